package services

import (
	"errors"
	"maps"
	"slices"
)

// Recover claims the ports that the slices name, and listens on them. It comes
// after HasSynced and before Run, once Nodes knows every member.
func (c *Controller) Recover() {
	type claim struct {
		target target
		slices []heldPorts
	}
	claims := map[int32]*claim{}
	c.leading.Store(true)
	for _, slice := range c.caches.slices.List() {
		if c.isOwnService(slice.service) {
			continue
		}
		set := c.lockSlices(slice.service)
		held := set.record(slice.name).held
		c.unlockSlices(slice.service, set)
		for _, port := range slice.ports {
			to := port.target
			if p := c.caches.livePod(to.pod); p == nil || p.namespace != slice.namespace || to.port < 1 || to.port > 65535 {
				to = target{}
			}
			if claims[port.number] == nil {
				claims[port.number] = &claim{target: to}
			}
			known := claims[port.number]
			known.slices = append(known.slices, held)
			// If slices disagree, either choice would lead one's clients to the other's pod.
			if known.target != to {
				known.target = target{}
			}
		}
	}
	for _, port := range slices.Sorted(maps.Keys(claims)) {
		if err := c.listeners.adopt(port, claims[port].target, claims[port].slices); err != nil && !errors.Is(err, errNotExposable) {
			c.opts.Log.Warn("cannot recover a port of an EndpointSlice; its pod gets another", "port", port, "error", err)
		}
	}
}
