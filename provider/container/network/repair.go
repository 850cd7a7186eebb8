//go:build linux

package network

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// repairPeriod leaves time for a second try within a minute of a flush.
const repairPeriod = 20 * time.Second

// maintain prepares the host ahead of the first pod, and then undoes each flush of the
// firewall. While the firewall stays the same, a look costs a few system calls and no process.
func (n *Network) maintain(ctx context.Context) {
	var sound, warned string
	state := func() string { return fmt.Sprint(n.host.PodCIDRs(), firewallVersion()) }
	for {
		if before := state(); n.uncheckedPorts.Swap(false) || before != sound {
			err := n.repair(ctx)
			if err != nil {
				// Another program may have added the same chain at that moment.
				err = n.repair(ctx)
			}
			// Only a pass that saw no change, its own included, shows that this state is sound.
			if sound = ""; err == nil && state() == before {
				sound = before
			}
			if err == nil {
				warned = ""
			} else if ctx.Err() == nil && err.Error() != warned {
				warned = err.Error()
				n.host.Log.Warn("cannot set up the pod network's bridge or firewall rules; trying again", "error", err)
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(n.repairPeriod):
		}
	}
}

func (n *Network) repair(ctx context.Context) error {
	err := n.ensureKubeletChains(ctx)
	if n.options.Bridge {
		err = errors.Join(err, n.bridge.repair(ctx))
	}
	return errors.Join(err, n.repairHostPorts(ctx))
}
