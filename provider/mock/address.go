package mock

import (
	"encoding/binary"
	"hash/crc32"
	"net/netip"

	"k8s.io/apimachinery/pkg/types"
)

// Pod addresses come from 240.0.0.0/5, which is reserved: traffic that a Service
// sends to a mock pod reaches no real host.
const network, hostMask uint32 = 240 << 24, 1<<27 - 1

// addressPool maps the addresses in use to their pods.
type addressPool map[string]types.UID

// claim keeps the address that a pod has, or picks one. Starting from the UID's
// hash keeps nodes, and pods that have yet to be adopted, out of each other's way.
func (p addressPool) claim(uid types.UID, ip string) string {
	for host := crc32.ChecksumIEEE([]byte(uid)); ip == ""; host++ {
		var octets [4]byte
		binary.BigEndian.PutUint32(octets[:], network|host&hostMask)
		if candidate := netip.AddrFrom4(octets).String(); p[candidate] == "" {
			ip = candidate
		}
	}
	p[ip] = uid
	return ip
}

func (p addressPool) release(uid types.UID, ips []string) {
	for _, ip := range ips {
		if p[ip] == uid {
			delete(p, ip)
		}
	}
}
