// Package hosts drives the built binary as several container nodes, each with a real
// kube-proxy in a network namespace of its own, on one dual-stack subnet. That subnet is
// a bridge inside the isolated machine, where the control plane and the registry run.
//
// Run it with `make test-hosts`. The gates act on the whole cluster, so no test is parallel.
package hosts

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

const (
	// registryAddress is on the subnet, since each host has a loopback of its own.
	registryAddress = machine.IP + ":5000"
	imageName       = "busybox:1"
)

// kubeProxy is the program's path, set once by TestMain.
var kubeProxy string

func TestMain(m *testing.M) {
	if err := machine.Install("../tools"); err != nil {
		os.Exit(fail(err))
	}
	if why := checkMachine(); why != nil {
		os.Exit(tools.Skip(why))
	}
	var err error
	if kubeProxy, err = tools.InstallKubeProxy(context.Background(), "../tools", os.Stderr); err != nil {
		os.Exit(fail(err))
	}
	os.Exit(machine.Run(func(images *registry.Registry) int {
		if err := serveImage(images); err != nil {
			return fail(err)
		}
		return harness.Main(m, harness.Options{Module: "..", IP: machine.IP, DualStack: true})
	}))
}

func checkMachine() error {
	if err := tools.CheckContainers("busybox", "ip", "ip6tables", "nsenter"); err != nil {
		return err
	}
	if _, err := os.Stat("/proc/sys/net/ipv6"); err != nil {
		return errors.New("the kernel has no IPv6")
	}
	return nil
}

func serveImage(images *registry.Registry) error {
	if _, err := images.PushBusybox(registry.Config{}); err != nil {
		return err
	}
	listener, err := net.Listen("tcp", registryAddress)
	if err != nil {
		return err
	}
	go func() { _ = http.Serve(listener, images) }() // Until the program ends.
	return nil
}

func fail(err error) int {
	fmt.Fprintln(os.Stderr, "e2e:", err)
	return 1
}
