// Calls the URL as a gRPC client does. It finishes its request only once a message has come back whole.
import http2 from "node:http2";

const session = http2.connect(process.argv[2]);
const headers = { ":method": "POST", te: "trailers", authorization: `Bearer ${process.env.KEY}` };
const call = session.request(headers, { waitForTrailers: true });
// It ends as the secret begins.
const message = Buffer.from("\0\0\0\0\x06ask-re");
const seen = { key: process.env.KEY, body: "" };
call.write(message);
call.on("wantTrailers", () => call.sendTrailers({ checksum: "1" }));
call.on("data", (data) => {
  seen.body += data;
  if (seen.body.length === message.length) call.end();
});
call.on("trailers", (trailers) => (seen.trailers = trailers));
call.on("end", () => session.close(() => console.log(JSON.stringify(seen))));
