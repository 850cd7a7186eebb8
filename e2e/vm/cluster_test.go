package vm

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

// cluster is all that runs on the host.
type cluster struct {
	*controlplane.ControlPlane
	registry *registry.Registry
	tools    tools.Paths
	dir      string
}

func startCluster(t *testing.T) *cluster {
	t.Helper()
	c := &cluster{registry: registry.Start(), dir: t.TempDir()}
	_, err := c.registry.PushBusybox(registry.Config{})
	expect.NoError(t, err)

	c.tools, err = tools.Install(t.Context(), "../tools", os.Stderr)
	expect.NoError(t, err)
	c.ControlPlane, err = controlplane.Start(t.Context(), controlplane.Options{Tools: c.tools, Dir: filepath.Join(c.dir, "cluster")})
	expect.NoError(t, err)
	t.Cleanup(c.Stop)
	return c
}

func (c *cluster) kubectl(t *testing.T, args ...string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), expect.Patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, c.tools.Kubectl, args...)
	cmd.Env = []string{"KUBECONFIG=" + c.Kubeconfig, "HOME=" + c.dir}
	return harness.Succeed(t, cmd)
}

func (c *cluster) exec(t *testing.T, pod, script string) string {
	t.Helper()
	return c.kubectl(t, "exec", pod, "--container=main", "--", "/bin/sh", "-c", script)
}

func (c *cluster) awaitReadyNode(t *testing.T) (node *v1.Node) {
	t.Helper()
	expect.Eventually(t, "a Ready Node", func(ctx context.Context) (err error) {
		if node, err = c.Client.CoreV1().Nodes().Get(ctx, nodeName, metav1.GetOptions{}); err != nil {
			return err
		}
		if ready := harness.NodeCondition(node, v1.NodeReady); ready.Status != v1.ConditionTrue {
			return fmt.Errorf("%s: %s", ready.Reason, ready.Message)
		}
		return nil
	})
	return node
}

// newPod is for the scheduler to place on a node of the provider.
func newPod(provider, name, script string) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: harness.Named(name),
		Spec: v1.PodSpec{
			NodeSelector: map[string]string{"virtual-kubelet.io/provider": provider},
			Tolerations:  []v1.Toleration{{Key: "virtual-kubelet.io/provider", Operator: v1.TolerationOpExists}},
			Containers:   []v1.Container{{Name: "main", Image: registryHost + "/busybox:1", Command: harness.Shell(script)}},
		},
	}
}

func limited(pod *v1.Pod, cpu, memory string) *v1.Pod {
	harness.MainOf(pod).Resources.Limits = v1.ResourceList{v1.ResourceCPU: resource.MustParse(cpu), v1.ResourceMemory: resource.MustParse(memory)}
	return pod
}

func (c *cluster) create(t *testing.T, pod *v1.Pod) {
	t.Helper()
	_, err := c.Client.CoreV1().Pods(metav1.NamespaceDefault).Create(t.Context(), pod, metav1.CreateOptions{})
	expect.NoError(t, err)
}

func (c *cluster) awaitPod(t *testing.T, name, what string, condition func(*v1.Pod) bool) (pod *v1.Pod) {
	t.Helper()
	expect.Eventually(t, "pod "+name+" to "+what, func(ctx context.Context) (err error) {
		pod, err = c.Client.CoreV1().Pods(metav1.NamespaceDefault).Get(ctx, name, metav1.GetOptions{})
		if err == nil && !condition(pod) {
			return fmt.Errorf("its status is %s", &pod.Status)
		}
		return err
	})
	return pod
}

func (c *cluster) awaitLogs(t *testing.T, pod, part string) {
	t.Helper()
	expect.Eventually(t, "the logs of pod "+pod, func(ctx context.Context) error {
		logs, err := c.Client.CoreV1().Pods(metav1.NamespaceDefault).GetLogs(pod, &v1.PodLogOptions{Container: "main"}).DoRaw(ctx)
		if err == nil && !bytes.Contains(logs, []byte(part)) {
			return fmt.Errorf("no %q in %q", part, logs)
		}
		return err
	})
}
