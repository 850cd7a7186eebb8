package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/stock"
)

// registryAddress is on the subnet, since each host has a loopback of its own.
const registryAddress = machine.IP + ":5000"

func (o options) runNetworkPart(ctx context.Context, images *registry.Registry, installed programs) error {
	listener, err := net.Listen("tcp", registryAddress)
	if err != nil {
		return err
	}
	go func() { _ = http.Serve(listener, images) }() // Until the program ends.
	// Pods reach the API server through its Service.
	cluster, err := startCluster(ctx, installed.controlPlane, "--endpoint-reconciler-type=lease")
	if err != nil {
		return err
	}
	version, err := cluster.Client.Discovery().ServerVersion()
	if err != nil {
		return err
	}
	addOns := addOns{programs: installed.addOns, kubectlPath: installed.controlPlane.Kubectl, cluster: cluster, version: version.GitVersion}
	if err := addOns.pushImages(images, filepath.Join(o.programs, "agnhost")); err != nil {
		return err
	}
	if err = o.startNetwork(ctx, addOns, installed); err == nil {
		err = o.test(ctx, cluster.Kubeconfig, installed.controlPlane.Kubectl, registryAddress)
	}
	if ctx.Err() != nil {
		return err
	}
	return errors.Join(err, addOns.dump(ctx, filepath.Join(o.report, addOnsDump)))
}

// startNetwork goes in an operator's order: the nodes join first, and the add-ons then make them Ready.
func (o options) startNetwork(ctx context.Context, addOns addOns, installed programs) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Minute)
	defer cancel()
	cluster := addOns.cluster
	hosts := hostsIn(os.TempDir())
	processes := make([]*child.Process, len(hosts))
	for i, h := range hosts {
		var err error
		if processes[i], err = o.startHost(h, cluster, installed); err != nil {
			return err
		}
	}
	for i, h := range hosts {
		if err := processes[i].Await(ctx, func(ctx context.Context) error { return h.routePods(ctx, cluster) }); err != nil {
			return err
		}
	}
	if err := addOns.install(ctx); err != nil {
		return err
	}
	for i, h := range hosts {
		if err := processes[i].Await(ctx, func(ctx context.Context) error { return stock.CheckSchedulable(ctx, cluster.Client, h.name) }); err != nil {
			return err
		}
	}
	if err := addOns.await(ctx); err != nil {
		return err
	}
	node, err := cluster.Client.CoreV1().Nodes().Get(ctx, hosts[0].name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	fmt.Printf("Two Nodes are Ready, with %s, and with flannel, kube-proxy and CoreDNS as pods.\n", node.Status.NodeInfo.ContainerRuntimeVersion)
	return nil
}

// routePods lets the API server's proxy reach the host's pods, as the machine is no node and so has no flannel.
func (h host) routePods(ctx context.Context, cluster *controlplane.ControlPlane) error {
	node, err := cluster.Client.CoreV1().Nodes().Get(ctx, h.name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	if node.Spec.PodCIDR == "" {
		return errors.New("the Node has no pod CIDR")
	}
	return run(exec.CommandContext(ctx, "ip", "route", "replace", node.Spec.PodCIDR, "via", h.ip))
}
