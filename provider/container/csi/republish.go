//go:build linux

package csi

import (
	"cmp"
	"fmt"
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

// keepPublished has a volume published again from time to time, if its driver requires that. The caller holds mu.
func (m *Manager) keepPublished(p *publication, r Request) {
	if !p.target.record.Republish {
		return
	}
	if p.request != nil {
		r.Bound = cmp.Or(r.Bound, p.request.Bound)
	} else {
		m.background(func() { m.republishWhileRequired(p) })
	}
	p.request = &r
}

func (m *Manager) republishWhileRequired(p *publication) {
	for {
		select {
		case <-p.wanted.Done():
			return
		case <-time.After(m.timing.republish):
		}
		var r *Request
		m.locked(func() {
			if p.target.record == nil || !p.target.record.Republish {
				p.request = nil
			}
			r = p.request
		})
		if r == nil {
			return
		}
		// The pod keeps what it has.
		if err := m.republish(p, *r); err != nil && p.wanted.Err() == nil {
			m.host.Observer.Event(provider.Event{
				Pod: r.Pod, Warning: true, Reason: "FailedMount", Message: fmt.Sprintf("MountVolume.SetUp failed for volume %q : %v", r.Volume.Name, err),
			})
		}
	}
}

func (m *Manager) republish(p *publication, r Request) (err error) {
	// An earlier agent read the claim.
	if r.Volume.CSI == nil && r.Bound == nil {
		if r.Bound, err = r.Inputs.Claim(p.wanted, r.Volume); err != nil {
			return err
		}
	}
	s, err := r.source()
	if err != nil {
		return err
	}
	if m.store.targetPath(s) != p.path {
		return fmt.Errorf("it was published at %s, which is no longer in the kubelet's folder", p.path)
	}
	return m.mount(p.wanted, r, s, true)
}
