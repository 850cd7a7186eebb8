package container

import (
	"context"
	"fmt"
	"slices"

	"github.com/google/go-cmp/cmp"

	"github.com/vkubelet/vkubelet/e2e/expect"
)

func (n node) awaitTraces(what string, want []string) {
	n.T.Helper()
	expect.Eventually(n.T, what, func(context.Context) error {
		if diff := cmp.Diff(want, n.Traces()); diff != "" {
			return fmt.Errorf("(-want +got):\n%s", diff)
		}
		return nil
	})
}

// awaitNoPodTraces waits until no file is named after a pod.
func (n node) awaitNoPodTraces() {
	n.T.Helper()
	expect.Eventually(n.T, "the pods' files to go", func(context.Context) error {
		traces := n.Traces()
		if i := slices.IndexFunc(traces, n.NamesAPod()); i >= 0 {
			return fmt.Errorf("%s is left", traces[i])
		}
		return nil
	})
}
