package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/agent"
	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
	"github.com/vkubelet/vkubelet/e2e/stock"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

const (
	containerProvider = "container"
	clusterProvider   = "cluster"
	slurmProvider     = "slurm"

	nodeName = "conformance"
)

func (o options) runNodePart(ctx context.Context, images *registry.Registry, installed programs) error {
	if err := pushStandIns(images, filepath.Join(o.programs, "agnhost")); err != nil {
		return err
	}
	cluster, err := startCluster(ctx, installed.controlPlane)
	if err != nil {
		return err
	}
	switch o.provider {
	case clusterProvider:
		err = o.startClusterNode(ctx, cluster, installed.controlPlane, installed.stock, images.Host+"/"+pauseImage)
	case slurmProvider:
		err = o.startSlurmNode(ctx, cluster)
	default:
		err = o.startContainerNode(ctx, cluster)
	}
	if err != nil {
		return err
	}
	if o.features, err = o.chooseFeatures(ctx, cluster); err != nil {
		return err
	}
	return o.test(ctx, cluster.Kubeconfig, installed.controlPlane.Kubectl, images.Host)
}

func startCluster(ctx context.Context, programs tools.Paths, apiServerFlags ...string) (*controlplane.ControlPlane, error) {
	return controlplane.Start(ctx, controlplane.Options{
		Tools: programs, Dir: filepath.Join(os.TempDir(), "cluster"), IP: machine.IP, APIServerFlags: apiServerFlags,
	})
}

func (o options) startContainerNode(ctx context.Context, cluster *controlplane.ControlPlane) error {
	if err := announceTestHandler(); err != nil {
		return err
	}
	env := append(machine.AgentEnv(), "KUBELET_PORT=10250", "VKUBELET_OCI_RUNTIME="+o.runtime, o.testHandlerEnv())
	if err := o.startAgent(ctx, cluster, o.newAgent(env)); err != nil {
		return err
	}
	object, err := cluster.Client.CoreV1().Nodes().Get(ctx, nodeName, metav1.GetOptions{})
	if err != nil {
		return err
	}
	reported := object.Status.NodeInfo.ContainerRuntimeVersion
	if !strings.HasPrefix(reported, o.runtime+"://") {
		return fmt.Errorf("the Node reports the runtime %s, and not %s", reported, o.runtime)
	}
	fmt.Printf("The Node is Ready, with %s.\n", reported)
	return nil
}

// startClusterNode gives the two nodes different names and addresses, so that no test
// passes by taking one for the other.
func (o options) startClusterNode(ctx context.Context, home *controlplane.ControlPlane, controlPlane tools.Paths, programs tools.StockNode, pause string) error {
	remote, err := stock.StartRemote(ctx, controlPlane, stock.Node{
		Programs: programs, Name: "remote", Dir: filepath.Join(os.TempDir(), "remote"),
		Runtime: o.runtime, PauseImage: pause, Launch: stock.LogTo(o.report),
	}, o.manifest)
	if err != nil {
		return err
	}
	// Some tests use hostPath and the host's network.
	if err := o.startAgent(ctx, home, o.newAgent(append(remote.AgentEnv, "VKUBELET_REMOTE_ALLOW_HOST_ACCESS=true"))); err != nil {
		return err
	}
	fmt.Println("The Node is Ready, with a kubelet as the remote node.")
	return nil
}

func (o options) startSlurmNode(ctx context.Context, cluster *controlplane.ControlPlane) error {
	user := slurmsite.User()
	shared, err := user.MkdirTemp()
	if err != nil {
		return err
	}
	// One test mounts the host's /etc/hosts.
	node := o.newAgent(append(slurmsite.AgentEnv(shared), "KUBELET_PORT=10250", "VKUBELET_ALLOWED_HOST_PATHS=/etc"))
	node.User = user.Credential()
	// The checkout may be closed to the user.
	if node.Binary, err = slurmsite.Publish(o.binary); err != nil {
		return err
	}
	if err := o.startAgent(ctx, cluster, node); err != nil {
		return err
	}
	fmt.Println("The Node is Ready, on a Slurm with one compute node.")
	return nil
}

func (o options) newAgent(env []string) *agent.Agent {
	return &agent.Agent{
		Binary: o.binary, Name: nodeName, Dir: os.TempDir(), FirstUID: agent.RandomFirstUID(),
		Env: append(env, "VKUBELET_DISABLE_TAINT=true"),
	}
}

func (o options) startAgent(ctx context.Context, cluster *controlplane.ControlPlane, node *agent.Agent) error {
	if err := errors.Join(writeCredentials(node, cluster), os.Symlink(filepath.Join(o.report, agentLog), node.Log())); err != nil {
		return err
	}
	if node.User != nil {
		if err := os.Chown(node.Kubeconfig(), int(node.User.Uid), int(node.User.Gid)); err != nil {
			return err
		}
	}
	process, err := node.Start()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	return process.Await(ctx, func(ctx context.Context) error {
		return errors.Join(node.CheckReady(ctx, cluster.Client), stock.CheckSchedulable(ctx, cluster.Client, nodeName))
	})
}

func writeCredentials(node *agent.Agent, cluster *controlplane.ControlPlane) error {
	config, err := cluster.Config(controlplane.Node(node.Name))
	if err != nil {
		return err
	}
	return controlplane.WriteKubeconfig(node.Kubeconfig(), config)
}
