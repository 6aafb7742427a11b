// Has Node take the name of a sandbox's port, such as 3000-ID.localhost, for the loopback. `tideyard serve` preloads
// this where the host's resolver does not know such names. It changes no other look-up.
"use strict";

const dns = require("dns");

const PORT_NAME = /^\d+-.*\.localhost$/i;

for (const api of [dns, dns.promises]) {
  // A proxy keeps the properties that `util.promisify` reads.
  api.lookup = new Proxy(api.lookup, {
    apply: (lookup, self, [host, ...rest]) => lookup.call(self, PORT_NAME.test(host) ? "localhost" : host, ...rest),
  });
}
