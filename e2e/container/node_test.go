package container

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	oci "github.com/google/go-containerregistry/pkg/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/client-go/rest"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
)

// node is a harness node whose pods are busybox containers.
type node struct {
	*harness.Node
	// hostUsers is that of its pods.
	hostUsers *bool
}

// newBridgeNode prepares a node with the generated bridge, which only one may have at a time.
func newBridgeNode(t *testing.T, env ...string) node {
	t.Helper()
	n := node{Node: harness.NewNode(t, slices.Concat(machine.AgentEnv(), []string{"VKUBELET_CLUSTER_DNS=" + clusterDNS}, env)...)}
	n.AfterStop = func() {
		if out, err := n.Subcommand("reset").CombinedOutput(); err != nil {
			t.Errorf("vkubelet reset: %v\n%s", err, out)
		}
	}
	return n
}

// newUnwiredNode prepares a node that waits for a CNI configuration.
func newUnwiredNode(t *testing.T, env ...string) node {
	t.Helper()
	n := newBridgeNode(t, env...)
	n.Env = append(n.Env, "VKUBELET_POD_NETWORK=cni", "VKUBELET_CNI_CONF_DIR="+n.path("net.d"))
	return n
}

// newNode prepares a node with a network of its own.
func newNode(t *testing.T, env ...string) node {
	t.Helper()
	n := newUnwiredNode(t, env...)
	n.installNetwork()
	return n
}

// installNetwork does what a network add-on would.
func (n node) installNetwork() {
	n.T.Helper()
	n.write("net.d/10-own.conflist", fmt.Sprintf(`{"cniVersion": "1.0.0", "name": %[1]q, "plugins": [
		{"type": "bridge", "bridge": %[1]q, "isDefaultGateway": true,
		 "ipam": {"type": "host-local", "subnet": "%[2]s0/24", "dataDir": %[3]q}},
		{"type": "portmap", "capabilities": {"portMappings": true}}]}`, n.Name, n.subnet(), n.path("addresses")))
}

// subnet is the first three parts of the addresses that installNetwork gives out.
func (n node) subnet() string { return "10.88." + strings.TrimPrefix(n.Name, "node-") + "." }

func (n node) in(t *testing.T) node { return node{Node: n.In(t), hostUsers: n.hostUsers} }

func (n node) path(name string) string { return filepath.Join(n.Dir, name) }

// write makes a file in the node's folder, and returns its path.
func (n node) write(name, content string) string {
	n.T.Helper()
	path := n.path(name)
	expect.NoError(n.T, os.MkdirAll(filepath.Dir(path), 0o755))
	expect.NoError(n.T, os.WriteFile(path, []byte(content), 0o644))
	return path
}

// idle runs until it is asked to stop, even as PID 1.
const idle = "trap 'exit 0' TERM; idle"

// serve answers HTTP on port 80 with the pod's name.
const serve = "hostname >/tmp/index.html; httpd -h /tmp; " + idle

func (n node) container(name, script string) v1.Container {
	container := n.Container(name, script)
	container.Image = images.busybox
	container.VolumeMounts = []v1.VolumeMount{{Name: "scratch", MountPath: n.Scratch("")}}
	return container
}

// pod has a name that no other has, and runs the script once in a container called main.
func (n node) pod(script string) *v1.Pod {
	test := strings.ToLower(filepath.Base(n.T.Name()))
	pod := n.Pod(strings.ReplaceAll(test[:min(len(test), 40)], "_", "-")+"-"+rand.String(5), "")
	pod.Spec.Containers[0] = n.container("main", script)
	pod.Spec.Volumes = []v1.Volume{{Name: "scratch", VolumeSource: hostPath(n.Scratch(""))}}
	pod.Spec.SecurityContext, pod.Spec.HostUsers = &v1.PodSecurityContext{}, n.hostUsers
	harness.MainOf(pod).SecurityContext = &v1.SecurityContext{}
	return pod
}

func (n node) podOf(image, script string) *v1.Pod {
	pod := n.pod(script)
	harness.MainOf(pod).Image = image
	return pod
}

// prints runs the pod to success, and compares its output line by line.
func (n node) prints(pod *v1.Pod, lines ...string) {
	n.T.Helper()
	expect.Equal(n.T, "the output of "+pod.Name, strings.Split(strings.TrimSuffix(n.Output(pod), "\n"), "\n"), lines)
}

// waits expects the pod's main container to wait for the reason, and returns the message.
func (n node) waits(pod *v1.Pod, reason string) string {
	n.T.Helper()
	return harness.StatusOf(n.Await(pod, "wait with "+reason, harness.Waiting(reason)), "main").State.Waiting.Message
}

func (n node) exec(pod *v1.Pod, script string) string {
	n.T.Helper()
	return strings.TrimSpace(n.Kubectl("exec", pod.Name, "--container=main", "--", "sh", "-c", script))
}

func (n node) remove(pods ...*v1.Pod) {
	n.T.Helper()
	for _, pod := range pods {
		n.DeleteWithin(pod, 1)
	}
	for _, pod := range pods {
		n.AwaitGone(pod)
	}
}

func (n node) awaitCondition(kind v1.NodeConditionType, status v1.ConditionStatus) v1.NodeCondition {
	n.T.Helper()
	return harness.NodeCondition(n.AwaitNode(fmt.Sprintf("have %s=%s", kind, status), func(node *v1.Node) bool {
		return harness.NodeCondition(node, kind).Status == status
	}), kind)
}

// awaitAnswer waits until the server pod answers at the address.
func awaitAnswer(t *testing.T, address string, pod *v1.Pod) {
	t.Helper()
	url := "http://" + address
	client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: expect.Patience}
	expect.Eventually(t, "an answer from "+url, func(context.Context) error {
		response, err := client.Get(url)
		if err != nil {
			return err
		}
		return response.Body.Close()
	})
	_, body := harness.Request(t, &rest.Config{Host: url, Timeout: expect.Patience}, http.MethodGet, "/")
	expect.Equal(t, "the answer from "+url, body, pod.Name+"\n")
}

// build puts the files on top of busybox.
func build(t *testing.T, config registry.Config, files registry.Files) oci.Image {
	t.Helper()
	top, err := files.Gzip()
	expect.NoError(t, err)
	image, err := registry.Image(config, images.base, top)
	expect.NoError(t, err)
	return image
}

// push stores the image in a repository of its own, and returns its name.
func push(t *testing.T, image oci.Image) string {
	t.Helper()
	return pushAs(t, rand.String(10)+":1", image)
}

func pushAs(t *testing.T, tagged string, image oci.Image) string {
	t.Helper()
	name, err := images.Push(tagged, image)
	expect.NoError(t, err)
	return name
}

func hostPath(path string) v1.VolumeSource {
	return v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: path}}
}

func emptyDir() v1.VolumeSource { return v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}} }

func amounts(cpu, memory string) v1.ResourceList {
	return v1.ResourceList{v1.ResourceCPU: resource.MustParse(cpu), v1.ResourceMemory: resource.MustParse(memory)}
}

func read(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	expect.NoError(t, err)
	return strings.TrimSpace(string(content))
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
