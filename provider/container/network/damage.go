//go:build linux

package network

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/containernetworking/cni/libcni"
	"k8s.io/apimachinery/pkg/types"
)

// errDamaged is returned once for a pod, so that it gets an event. The retry succeeds.
var errDamaged = errors.New("the pod's network record was damaged")

// setAside undoes what it can of an attachment whose record cannot be read, and moves the record out of the way.
func (n *Network) setAside(ctx context.Context, file *os.File, uid types.UID, netns string, damage error) error {
	rec, err := n.reconstruct(uid)
	if err == nil {
		err = n.del(ctx, file, rec, netns)
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	outcome := "its network was torn down without it"
	if err != nil {
		outcome = "its address may stay taken: " + err.Error()
	}
	aside := filepath.Join(n.host.StateDir, "damaged", filepath.Base(file.Name()))
	if err := errors.Join(os.MkdirAll(filepath.Dir(aside), 0o700), os.RemoveAll(aside), os.Rename(file.Name(), aside)); err != nil {
		return err
	}
	return fmt.Errorf("%w (%w), and is now %s; %s", errDamaged, damage, aside, outcome)
}

// reconstruct stands in for a record with what libcni has kept of the ADD, or else with today's configuration.
func (n *Network) reconstruct(uid types.UID) (rec *record, err error) {
	// portmap removes all the rules of a pod, but only if it is told of some port.
	rec = &record{UID: uid, Arguments: arguments{Ports: []portMapping{{HostPort: 1, ContainerPort: 1, Protocol: "tcp"}}}}
	cached, _ := n.cni(nil).GetCachedAttachments(string(uid))
	for _, attachment := range cached {
		list, err := libcni.NetworkConfFromBytes(attachment.Config)
		if err != nil {
			continue
		}
		rec.Config, rec.Netns = configOf(list), attachment.NetNS
		for _, arg := range attachment.CniArgs {
			switch arg[0] {
			case namespaceArg:
				rec.Arguments.Namespace = arg[1]
			case nameArg:
				rec.Arguments.Name = arg[1]
			}
		}
		return rec, nil
	}
	if !n.options.Bridge {
		rec.Config, err = n.options.clusterConfig()
		return rec, err
	}
	cidrs, err := ParsePodCIDRs(n.host.PodCIDRs())
	if err != nil {
		return nil, err
	}
	rec.Config, err = bridgeConfig(cidrs, ethernetMTU, n.bridge.dataDir, rec.Arguments)
	return rec, err
}
