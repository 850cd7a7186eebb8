// Package kubelet drives the built binary as a cluster node whose remote node is a real
// kubelet with containerd, in namespaces that end with the tests.
//
// Run it with `make test-kubelet`.
package kubelet

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/stock"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

const (
	remoteNode   = "stock"
	pauseCommand = "sleep 1000000"
)

// remote is set up once, by TestMain.
var remote struct {
	*stock.Remote
	busybox string
}

func TestMain(m *testing.M) {
	if err := machine.Install("../tools"); err != nil {
		os.Exit(fail(err))
	}
	if why := tools.CheckContainers("crun", "busybox"); why != nil {
		os.Exit(tools.Skip(why))
	}
	programs, err := tools.InstallStockNode(context.Background(), os.Stderr)
	if err != nil {
		os.Exit(fail(err))
	}
	os.Exit(machine.Run(func(images *registry.Registry) int {
		dir := filepath.Join(os.TempDir(), remoteNode)
		if err := startRemote(images, programs, dir); err != nil {
			return fail(err)
		}
		code := harness.Main(m, harness.Options{Module: "..", IP: machine.IP})
		if code != 0 {
			fmt.Fprintf(os.Stderr, "--- the kubelet's log\n%s\n", child.Tail(filepath.Join(dir, "kubelet.log"), 20))
		}
		return code
	}))
}

func startRemote(images *registry.Registry, programs tools.StockNode, dir string) error {
	controlPlane, err := tools.Install(context.Background(), "../tools", os.Stderr)
	if err != nil {
		return err
	}
	if remote.busybox, err = images.PushBusybox(registry.Config{Env: []string{"PATH=/bin"}, Cmd: strings.Fields(pauseCommand)}); err != nil {
		return err
	}
	remote.Remote, err = stock.StartRemote(context.Background(), controlPlane, stock.Node{
		Programs: programs, Name: remoteNode, Dir: dir, Runtime: "crun", PauseImage: remote.busybox, Launch: stock.LogTo(dir),
		// The kubelet's periodic sync must not do the agent's work.
		SyncPeriod: time.Hour,
	}, "../../deploy/kubernetes/remote.yaml")
	return err
}

func fail(err error) int {
	fmt.Fprintln(os.Stderr, "e2e:", err)
	return 1
}

// startHome returns a Ready node whose pods run on the kubelet.
func startHome(t *testing.T) *harness.Node {
	t.Helper()
	n := harness.StartNode(t, remote.AgentEnv...)
	n.AwaitNode("have room for pods", func(node *v1.Node) bool { return node.Status.Allocatable.Pods().Value() > 0 })
	return n
}

// idle ends at SIGTERM, which a container's first process would otherwise ignore.
const idle = "trap 'exit 0' TERM; idle"

func newPod(n *harness.Node, name, script string) *v1.Pod {
	pod := n.Pod(name, script)
	harness.MainOf(pod).Image = remote.busybox
	return pod
}

// twinOf returns the remote pod that stands for a home pod.
func twinOf(t *testing.T, home *v1.Pod) *v1.Pod {
	t.Helper()
	list, err := remote.Cluster.Client.CoreV1().Pods(metav1.NamespaceAll).List(t.Context(), metav1.ListOptions{
		LabelSelector: "virtual-kubelet.io/home-uid=" + string(home.UID),
	})
	expect.NoError(t, err)
	if len(list.Items) != 1 {
		t.Fatalf("pod %s has %d remote pods", home.Name, len(list.Items))
	}
	return &list.Items[0]
}
