//go:build linux

package network

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"time"
)

// retireRoutes returns once an earlier agent's routes are gone.
func (n *Network) retireRoutes(ctx context.Context) {
	for pause := firstRetry; ; pause = min(2*pause, lastRetry) {
		err := n.bridge.withdrawRoutes(ctx)
		if err == nil || ctx.Err() != nil {
			return
		}
		if pause == firstRetry {
			n.host.Log.Warn("the Routes gate is off, but its routes remain; trying again", "error", err)
		}
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		}
	}
}

// withdrawRoutes removes the routes and their exemptions, if this state folder ever had any.
func (b *bridge) withdrawRoutes(ctx context.Context) error {
	if err := b.changing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer b.changing.Release(1)
	if _, err := os.Stat(b.peersFile()); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	link, err := findLink()
	if err != nil {
		return err
	}
	if otherOwner(link, b.dataDir) == "" {
		table, err := readRouteTable()
		for _, route := range table.ours {
			err = cmp.Or(err, deleteRoute(route))
		}
		if err := cmp.Or(err, removeExemptions(ctx)); err != nil {
			return fmt.Errorf("remove the routes to other nodes' pods: %w", err)
		}
	}
	b.peers = nil
	b.doubtRules()
	return os.Remove(b.peersFile())
}

// removeExemptions needs no pod CIDR, as the host may have left the bridge network.
func removeExemptions(ctx context.Context) error {
	for _, f := range []family{ipv4(), ipv6()} {
		// A host that cannot list the chain does not have it.
		present, _ := f.list(ctx, "nat", masqueradeChain)
		var deletions []string
		for _, line := range present {
			if rule, ok := strings.CutPrefix(line, "-A "); ok && strings.HasSuffix(rule, peerMark) {
				deletions = append(deletions, "-D "+rule)
			}
		}
		if err := f.apply(ctx, "nat", deletions); err != nil {
			return err
		}
	}
	return ctx.Err()
}
