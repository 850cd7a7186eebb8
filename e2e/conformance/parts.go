package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"
	"syscall"
)

// Each part has a cluster of its own.
const (
	nodePart    = "node"
	networkPart = "network"
)

// selection picks tests by regular expressions on their source files and their names.
type selection struct {
	files, focus string
	skips        []skip
	// procs is how many run at once, by default.
	procs int
}

type skip struct{ pattern, why string }

func (o options) selection() selection {
	disruptive := skip{`\[Disruptive\]`, "they restart or reconfigure a kubelet"}
	if o.part == networkPart {
		// The node part has those in common too, but only here do they cross from one node to another.
		// Ginkgo runs serial tests by themselves, after the others. The DNS tests' pods
		// loop on dig, so fewer run at once than in the node part.
		return selection{`test/e2e/(common/)?network/`, cmp.Or(o.focus, `\[Conformance\]`), []skip{disruptive}, 8}
	}
	return selection{`test/e2e/common/`, cmp.Or(o.focus, strings.Join(append([]string{"NodeConformance"}, o.features...), "|")), []skip{
		{`\[Serial\]`, "they need the cluster to themselves"},
		disruptive,
		{`should cap back-off at MaxContainerBackOff`, "it takes half an hour"},
		{`should enable privileged commands`, "it needs dummy links, which not every kernel has"},
		{`UserNamespacesPodSecurityStandards`, "it tests an alpha gate of the API server"},
	}, 16}
}

// parts returns those that the options ask for.
func (o options) parts() ([]string, error) {
	switch {
	case o.part != "" && o.part != nodePart && o.part != networkPart:
		return nil, fmt.Errorf("the part is %s or %s, and not %q", nodePart, networkPart, o.part)
	case o.part == networkPart && o.provider != containerProvider:
		return nil, fmt.Errorf("only the %s provider has the %s part", containerProvider, networkPart)
	case o.stock && o.part != networkPart:
		return nil, errors.New("-stock goes with the part " + networkPart)
	case o.part == "" && o.provider == containerProvider && o.focus == "":
		return []string{nodePart, networkPart}, nil
	}
	return []string{cmp.Or(o.part, nodePart)}, nil
}

// runEach runs this program once for each part, since a process can make only one machine.
func runEach(parts []string) (code int) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	self, err := os.Executable()
	if err != nil {
		return exitCode(err)
	}
	for _, part := range parts {
		cmd := exec.CommandContext(ctx, self, slices.Concat(os.Args[1:], []string{"-part", part})...)
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
		if err := cmd.Run(); err != nil {
			code = exitCode(fmt.Errorf("the %s part: %w", part, err))
		}
	}
	return code
}
