// Package slurm joins package slurmsite's Slurm to package gatewaysite's home cluster. The agent is an
// ordinary user's, behind a NAT. The compute node reaches it and Slurm's controller, and has no route to home's pods or Services.
//
// Run it with `make test-gateway`.
package slurm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/gatewaysite"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

// These are set up once, by TestMain.
var (
	home = &gatewaysite.Site{Module: "../.."}
	site *slurmsite.Site
)

func TestMain(m *testing.M) {
	ctx := context.Background()
	if err := errors.Join(home.Install(ctx), slurmsite.Install("../../tools")); err != nil {
		os.Exit(fail(err))
	}
	if why := errors.Join(gatewaysite.Check(), slurmsite.Check()); why != nil {
		os.Exit(tools.SkipTests("the tests of the gateway on Slurm", why))
	}
	os.Exit(machine.Run(func(images *registry.Registry) int {
		var err error
		if site, err = slurmsite.Start(ctx, images); err == nil {
			err = exec.Command("ip", "-netns", slurmsite.ComputeHost, "route", "delete", "default").Run()
		}
		if err != nil {
			return fail(err)
		}
		return home.Main(m, images)
	}))
}

func fail(err error) int {
	fmt.Fprintln(os.Stderr, "e2e:", err)
	return 1
}

// siteNetwork is a link between the compute node and the agent's host $host, whose address is $ip.
const siteNetwork = `
ip -netns $compute link add $host up type veth peer name site netns $host
ip -netns $host link set site up
ip -netns $compute route add $ip dev $host src $compute_ip
ip -netns $host route add $compute_ip dev site
`

// newNode prepares a slurm node without starting its agent.
func newNode(t *testing.T, env ...string) *gatewaysite.Node {
	t.Helper()
	user := slurmsite.User()
	shared, err := user.MkdirTemp()
	expect.NoError(t, err)
	n := home.NewNode(t, slurmsite.AgentEnv(shared)...)
	n.Env = slices.Concat(n.Env, []string{"VKUBELET_PLAIN_HTTP_REGISTRIES=" + gatewaysite.RegistryAddress, "VKUBELET_SLURM_ADVERTISE_ADDRESS=" + n.NAT.IP}, env)
	n.User = user.Credential()
	expect.NoError(t, errors.Join(n.GiveToUser(), n.NAT.Allow(machine.IP, "6817")))

	join := exec.Command("sh", "-euc", siteNetwork)
	join.Env = append(os.Environ(), "compute="+slurmsite.ComputeHost, "compute_ip="+slurmsite.ComputeIP, "host="+filepath.Base(n.NAT.Netns), "ip="+n.NAT.IP)
	harness.Succeed(t, join)
	t.Cleanup(func() {
		outputs, _ := filepath.Glob(filepath.Join(shared, "*", "output", "*.out")) // The pattern is well formed.
		for _, path := range outputs {
			if t.Failed() {
				t.Logf("the job's output in %s:\n%s", filepath.Base(path), child.Tail(path, 30))
			}
		}
	})
	return n
}

// run returns the outcome of a script in the pod.
func run(n *gatewaysite.Node, pod *v1.Pod, script string) harness.Outcome {
	n.T.Helper()
	return harness.Execute(n.T, n.Command("exec", "--namespace="+pod.Namespace, pod.Name, "--", "sh", "-c", "exec 2>&1; "+script))
}

// awaitOutput runs a script in the pod until its output has the text.
func awaitOutput(n *gatewaysite.Node, pod *v1.Pod, script, want string) {
	n.T.Helper()
	expect.Eventually(n.T, fmt.Sprintf("%q to print %q", script, want), func(context.Context) error {
		if got := run(n, pod, script); !strings.Contains(got.Stdout, want) {
			return fmt.Errorf("got %+v", got)
		}
		return nil
	})
}
