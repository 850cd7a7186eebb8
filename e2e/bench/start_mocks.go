package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
)

// startKwok also creates the Nodes, which kwok leaves to its user.
func (a *arena) startKwok(ctx context.Context, count int) (*contender, error) {
	program := a.programs.kwok.Program
	c, err := a.newContender(kwok, numbered(kwok, count), controlplane.Admin(), program)
	if err != nil {
		return nil, err
	}
	args := []string{"--kubeconfig=" + c.path("kubeconfig"), "--node-lease-duration-seconds=40", "--cidr=10.0.0.0/10", "--node-ip=127.0.0.1"}
	for _, stage := range a.programs.kwok.Stages {
		args = append(args, "--config="+stage)
	}
	if count == 1 {
		// It then sees no other contender's pods.
		args = append(args, "--manage-single-node="+c.nodes[0])
	} else {
		args = append(args, "--manage-all-nodes")
	}
	if _, err := a.launch(c, c.command(program, args...)); err != nil {
		return nil, err
	}
	if err := inParallel(ctx, count, func(ctx context.Context, i int) error {
		_, err := a.client.CoreV1().Nodes().Create(ctx, &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: c.nodes[i]}}, metav1.CreateOptions{})
		return err
	}); err != nil {
		return nil, err
	}
	return c, a.awaitNodes(ctx, c)
}

// startUpstream sets only what the program cannot do without, and the capacity.
func (a *arena) startUpstream(ctx context.Context) (*contender, error) {
	c, err := a.newContender(upstream, []string{upstream}, controlplane.Admin(), a.programs.upstream)
	if err != nil {
		return nil, err
	}
	pair, err := a.cluster.ServerCA.Issue(controlplane.Node(upstream), "127.0.0.1")
	if err != nil {
		return nil, err
	}
	if err := errors.Join(
		os.WriteFile(c.path("serving.crt"), pair.Cert, 0o600), os.WriteFile(c.path("serving.key"), pair.Key, 0o600),
		os.WriteFile(c.path("mock.json"), fmt.Appendf(nil, `{%q: {"pods": "%d"}}`, upstream, maxPods), 0o600),
	); err != nil {
		return nil, err
	}
	cmd := c.command(a.programs.upstream,
		"--provider=mock", "--provider-config="+c.path("mock.json"), "--nodename="+upstream, "--kubeconfig="+c.path("kubeconfig"))
	cmd.Env = append(cmd.Env,
		"APISERVER_CERT_LOCATION="+c.path("serving.crt"), "APISERVER_KEY_LOCATION="+c.path("serving.key"), "VKUBELET_POD_IP=127.0.0.1")
	if _, err := a.launch(c, cmd); err != nil {
		return nil, err
	}
	return c, a.awaitNodes(ctx, c)
}
