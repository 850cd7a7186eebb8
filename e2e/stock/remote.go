package stock

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

// Remote is a remote cluster for the cluster provider, with one stock node. It ends with the machine.
type Remote struct {
	Cluster *controlplane.ControlPlane
	// AgentEnv makes an agent run its pods there. They are routed, since the machine reaches them.
	AgentEnv []string
}

// StartRemote returns once pods can be scheduled to the node. manifest is the path of remote.yaml.
func StartRemote(ctx context.Context, programs tools.Paths, node Node, manifest string) (*Remote, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	cluster, err := controlplane.Start(ctx, controlplane.Options{Tools: programs, Dir: node.path("cluster")})
	if err != nil {
		return nil, err
	}
	kubelet, err := node.Start(ctx, cluster)
	if err != nil {
		return nil, err
	}
	credentials, err := cluster.InstallRemote(ctx, manifest)
	if err != nil {
		return nil, err
	}
	kubeconfig := node.path("remote.kubeconfig")
	if err := controlplane.WriteKubeconfig(kubeconfig, credentials); err != nil {
		return nil, err
	}
	remote := &Remote{
		Cluster:  cluster,
		AgentEnv: []string{"VKUBELET_PROVIDER=cluster", "VKUBELET_REMOTE_KUBECONFIG=" + kubeconfig, "VKUBELET_PODS_ROUTED=true"},
	}
	return remote, kubelet.Await(ctx, func(ctx context.Context) error { return CheckSchedulable(ctx, cluster.Client, node.Name) })
}

// CheckSchedulable returns nil if a Node has room for pods, and no taint. A new one is tainted until it is Ready.
func CheckSchedulable(ctx context.Context, client kubernetes.Interface, name string) error {
	node, err := client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	if room := node.Status.Allocatable[v1.ResourcePods]; room.IsZero() || len(node.Spec.Taints) > 0 {
		return fmt.Errorf("the Node has room for %s pods, and the taints %v", &room, node.Spec.Taints)
	}
	return nil
}

// LogTo returns a Node.Launch that writes each program's output to <dir>/<program>.log.
func LogTo(dir string) func(*exec.Cmd) (*child.Process, error) {
	return func(cmd *exec.Cmd) (*child.Process, error) {
		return child.Start(cmd, filepath.Join(dir, filepath.Base(cmd.Path)+".log"))
	}
}
