package main

import (
	"context"
	"fmt"
	"slices"

	"github.com/vkubelet/vkubelet/e2e/agent"
	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/machine"
)

func (a *arena) startContainerNode(ctx context.Context, node string) (*contender, error) {
	return a.startVkubelet(ctx, node, []string{node}, controlplane.Node(node), append(machine.AgentEnv(), "VKUBELET_OCI_RUNTIME=crun"))
}

// startMockNodes acts as the administrator, as kwok and upstream do here.
func (a *arena) startMockNodes(ctx context.Context, count int) (*contender, error) {
	nodes, env := []string{vkubelet}, []string{"VKUBELET_PROVIDER=mock"}
	if count > 1 {
		nodes, env = numbered(vkubelet, count), append(env, fmt.Sprint("VKUBELET_NODE_COUNT=", count))
	}
	return a.startVkubelet(ctx, vkubelet, nodes, controlplane.Admin(), env)
}

func numbered(prefix string, count int) []string {
	names := make([]string, count)
	for i := range names {
		names[i] = fmt.Sprint(prefix, "-", i)
	}
	return names
}

func (a *arena) startVkubelet(ctx context.Context, name string, nodes []string, user controlplane.User, env []string) (*contender, error) {
	c, err := a.newContender(vkubelet, nodes, user, a.programs.vkubelet)
	if err != nil {
		return nil, err
	}
	c.log = name
	node := &agent.Agent{
		Binary: a.programs.vkubelet, Name: name, Dir: c.dir, FirstUID: agent.RandomFirstUID(),
		Env: slices.Concat(env, []string{fmt.Sprint("VKUBELET_PODS=", maxPods+1)}, a.env),
	}
	// The next agent needs the bridge, and must not be charged for this one's keeper.
	c.stops = append(c.stops, func() {
		if output, err := node.Subcommand("reset").CombinedOutput(); err != nil {
			a.abort(fmt.Errorf("vkubelet reset: %w\n%s", err, output))
		}
		if err := node.Sweep(settling); err != nil {
			a.abort(err)
		}
	})
	if _, err := a.launch(c, node.Subcommand()); err != nil {
		return nil, err
	}
	return c, a.awaitNodes(ctx, c)
}
