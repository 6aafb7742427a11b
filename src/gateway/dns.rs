//! Answers a sandbox's DNS queries. None is ever forwarded.
//!
//! An allowed name gets a made-up address, by which the gateway later knows which name a connection
//! is for. The real look-up happens then, on the host.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use hickory_proto::op::{Message, MessageType, OpCode, ResponseCode};
use hickory_proto::rr::{RData, Record, RecordType};

use crate::policy::network::{Host, Name};

/// Part of the range that is set aside for benchmarks, which no real host has.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);
const ADDRESSES: usize = 65_000;
const TTL_SECONDS: u32 = 60;

/// When the addresses run out, the oldest is given to the next name.
#[derive(Default)]
pub(super) struct MadeUpAddresses {
    names: Vec<Name>,
    indices: HashMap<Name, usize>,
    issued: usize,
}

impl MadeUpAddresses {
    pub fn address_of(&mut self, name: &Name) -> Ipv4Addr {
        let index = self.indices.get(name).copied().unwrap_or_else(|| {
            let index = self.issued % ADDRESSES;
            self.issued += 1;
            match self.names.get_mut(index) {
                Some(oldest) => _ = self.indices.remove(&std::mem::replace(oldest, name.clone())),
                None => self.names.push(name.clone()),
            }
            self.indices.insert(name.clone(), index);
            index
        });
        Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + index as u32)
    }

    pub fn name_at(&self, address: Ipv4Addr) -> Option<&Name> {
        self.names.get(address.to_bits().checked_sub(FIRST_ADDRESS.to_bits())? as usize)
    }
}

/// The reply to a query, if it is one. `resolve` is also told whether an address was asked for, and
/// returns none for a host that is denied.
pub(super) fn answer(
    packet: &[u8],
    resolve: impl FnOnce(&Host, bool) -> Option<Ipv4Addr>,
) -> Option<Vec<u8>> {
    let request = Message::from_vec(packet).ok()?;
    let ([query], MessageType::Query, OpCode::Query) =
        (&request.queries[..], request.metadata.message_type, request.metadata.op_code)
    else {
        return None;
    };
    let mut reply = Message::response(request.metadata.id, OpCode::Query);
    reply.metadata.recursion_desired = request.metadata.recursion_desired;
    reply.metadata.recursion_available = true;
    reply.add_query(query.clone());
    let wants_address = matches!(query.query_type, RecordType::A | RecordType::AAAA);
    match Host::parse(&query.name.to_ascii()).ok().and_then(|host| resolve(&host, wants_address)) {
        Some(address) if query.query_type == RecordType::A => {
            reply.add_answer(Record::from_rdata(query.name.clone(), TTL_SECONDS, RData::A(address.into())));
        }
        Some(_) => {}
        None => reply.metadata.response_code = ResponseCode::NXDomain,
    }
    reply.to_vec().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_keeps_its_address_until_all_are_used() {
        let (mut addresses, name) =
            (MadeUpAddresses::default(), |n| Name::parse(&format!("n{n}.test")).unwrap());
        let first = addresses.address_of(&name(0));
        (1..ADDRESSES).for_each(|n| assert_ne!(addresses.address_of(&name(n)), first));
        assert_eq!(addresses.address_of(&name(0)), first);
        assert_eq!(addresses.address_of(&name(ADDRESSES)), first);
        assert_eq!(addresses.name_at(first), Some(&name(ADDRESSES)));
        assert_eq!(addresses.indices.len(), ADDRESSES);
    }

    #[test]
    fn a_dot_inside_a_label_does_not_make_another_name() {
        let query = b"id\x01\0\0\x01\0\0\0\0\0\0\x09good.test\0\0\x01\0\x01";
        let reply = answer(query, |host, _| panic!("{host} was asked about")).unwrap();
        assert_eq!(Message::from_vec(&reply).unwrap().metadata.response_code, ResponseCode::NXDomain);
    }
}
