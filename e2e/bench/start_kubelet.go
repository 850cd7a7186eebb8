package main

import (
	"context"
	"os/exec"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/stock"
)

func (a *arena) startKubelet(ctx context.Context) (*contender, error) {
	programs := a.programs.stock
	c, err := a.newContender(kubelet, []string{kubelet}, controlplane.Node(kubelet), programs.Kubelet, programs.Containerd, programs.Shim)
	if err != nil {
		return nil, err
	}
	node := stock.Node{
		Programs: programs, Name: kubelet, Dir: c.dir, Runtime: "crun", PauseImage: a.image, MaxPods: maxPods,
		Launch: func(cmd *exec.Cmd) (*child.Process, error) { return a.launch(c, cmd) },
	}
	patient, cancel := context.WithTimeout(ctx, a.stepPatience)
	defer cancel()
	if _, err := node.Start(patient, a.cluster); err != nil {
		return nil, err
	}
	return c, a.awaitNodes(ctx, c)
}
