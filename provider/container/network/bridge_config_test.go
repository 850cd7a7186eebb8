//go:build linux

package network

import (
	"log/slog"
	"strings"
	"testing"
)

func TestWarnsOfMorePodsThanAddresses(t *testing.T) {
	r := newRig(t)
	for maxPods, want := range map[int]bool{253: false, 254: true} {
		n := r.openBridge(t, "fd00:1::/64", "10.1.0.0/24")
		var log strings.Builder
		n.bridge.maxPods, n.bridge.host.Log = maxPods, slog.New(slog.NewTextHandler(&log, nil))
		_, err := n.bridge.configFor(t.Context(), pluginArgs{})
		must(t, err)
		if strings.Contains(log.String(), "addresses=253") != want {
			t.Errorf("with %d pods the log is %q", maxPods, &log)
		}
		must(t, n.Reset(t.Context()))
	}
}
