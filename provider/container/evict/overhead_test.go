//go:build linux

package evict

import (
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
)

func TestOverheadCountsOnlyBesideARequest(t *testing.T) {
	onNode(t, func(_ *testing.T, n *node) {
		within, unasked := n.add("within", 0, 9*mi, asks("1Mi")), n.add("asks for nothing", 0, 2*mi)
		n.add("just over", 0, 9*mi, asks("8Mi"))
		n.do(func() {
			within.Spec.Overhead, unasked.Spec.Overhead = one(v1.ResourceMemory, "8Mi"), one(v1.ResourceMemory, "8Mi")
			n.supplies.Memory.Available = 0
		})
		n.after(time.Hour, "asks for nothing", "just over", "within")
	})
}
