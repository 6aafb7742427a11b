//! Tells the host's own addresses from those of other machines.

use std::io;
use std::net::{IpAddr, UdpSocket};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const NLMSGHDR_BYTES: usize = 16;
const RTMSG_BYTES: usize = 12;
const RTM_TYPE_OFFSET: usize = NLMSGHDR_BYTES + 7;

/// Whether a connection to this address would stay on the host. Addresses come and go, so the kernel is
/// asked each time.
pub(super) fn is_own_address(address: IpAddr) -> bool {
    let address = address.to_canonical();
    has_local_route(address).unwrap_or_else(|_| {
        // Netlink may be denied to us. Any doubt then counts as yes.
        let bound = UdpSocket::bind((address, 0));
        !bound.is_err_and(|error| {
            matches!(error.raw_os_error(), Some(libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT))
        })
    })
}

/// What `ip route get` asks. Unlike a list of the interfaces' addresses, it covers `local` routes too.
fn has_local_route(address: IpAddr) -> io::Result<bool> {
    let (family, octets) = match address {
        IpAddr::V4(address) => (libc::AF_INET, address.octets().to_vec()),
        IpAddr::V6(address) => (libc::AF_INET6, address.octets().to_vec()),
    };
    let attribute_bytes = 4 + octets.len();
    let request = [
        &((NLMSGHDR_BYTES + RTMSG_BYTES + attribute_bytes) as u32).to_ne_bytes()[..],
        &libc::RTM_GETROUTE.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        &[family as u8, 8 * octets.len() as u8],
        &[0; RTMSG_BYTES - 2],
        &(attribute_bytes as u16).to_ne_bytes(),
        &libc::RTA_DST.to_ne_bytes(),
        &octets,
    ];
    let socket =
        rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    rustix::net::send(&socket, &request.concat(), SendFlags::empty())?;
    // The kernel has answered by the time that `send` returns.
    let mut reply = [0; NLMSGHDR_BYTES + RTMSG_BYTES];
    rustix::net::recv(&socket, &mut reply, RecvFlags::DONTWAIT)?;
    if u16::from_ne_bytes([reply[4], reply[5]]) == libc::RTM_NEWROUTE {
        return Ok(reply[RTM_TYPE_OFFSET] == libc::RTN_LOCAL);
    }
    match -i32::from_ne_bytes([reply[16], reply[17], reply[18], reply[19]]) {
        libc::ENETUNREACH | libc::EHOSTUNREACH => Ok(false),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_address_of_a_local_route_is_the_hosts_own() {
        assert!(has_local_route([127, 3, 2, 1].into()).unwrap());
        assert!(is_own_address("::ffff:127.0.0.1".parse().unwrap()));
    }
}
