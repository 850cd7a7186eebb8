package kubeadm

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/vkubelet/vkubelet/e2e/agent"
	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
)

const (
	nodeName  = "edge"
	adminConf = "/etc/kubernetes/admin.conf"
	webImage  = "example.com/web:1"
	webPage   = "served with no kubelet"
)

// controlPlane names its programs, which are also the names of their images and pods.
func controlPlane() []string {
	return []string{"etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"}
}

// The steps are those that docs/static-pods.md gives an operator.
func TestAClusterWithNoKubelet(t *testing.T) {
	h := newHost(t)
	h.boot()
	version := strings.TrimSpace(h.run("kubeadm", "version", "--output=short"))
	archive := saveImages(t, strings.Fields(h.run("kubeadm", "config", "images", "list", "--kubernetes-version="+version)))
	expect.Eventually(t, "the agent's socket", func(context.Context) error { return h.Subcommand("images").Run() })
	harness.Succeed(t, h.Subcommand("images", "import", archive))

	h.run("kubeadm", "init", "--kubernetes-version="+version, "--node-name="+nodeName, "--apiserver-advertise-address="+machine.IP,
		"--pod-network-cidr=10.244.0.0/16", "--skip-phases=preflight,mark-control-plane,addon")
	h.run("kubectl", "create", "deployment", "web", "--image="+webImage)
	before := h.awaitPods(func(*v1.Pod) bool { return true })
	for _, program := range controlPlane() {
		pod := before[program]
		expect.Equal(t, program+"'s mirror pod", pod.Name, program+"-"+nodeName)
		expect.Equal(t, program+"'s owner", metav1.GetControllerOf(pod).Kind, "Node")
	}
	// The API server's own container was there before the join, and went through it untouched.
	expect.Equal(t, "the API server's restarts", before["kube-apiserver"].Status.ContainerStatuses[0].RestartCount, 0)
	awaitPage(t, before["web"])
	expect.Contains(t, "etcd's log", h.run("kubectl", "logs", "--namespace=kube-system", "etcd-"+nodeName), "ready to serve client requests")

	h.process.Kill()
	expect.NoError(t, h.CutPower(expect.Patience))
	h.boot()
	after := h.awaitPods(func(pod *v1.Pod) bool {
		return pod.Status.ContainerStatuses[0].RestartCount > before[roleOf(pod)].Status.ContainerStatuses[0].RestartCount
	})
	for role, pod := range after {
		expect.Equal(t, role+"'s UID", pod.UID, before[role].UID)
	}
	awaitPage(t, after["web"])

	// kubeadm replaces only the manifests that differ, and waits until their mirror pods have another hash.
	patches := t.TempDir()
	expect.NoError(t, os.WriteFile(filepath.Join(patches, "kube-scheduler.yaml"), []byte("metadata: {labels: {upgraded: 'true'}}"), 0o600))
	h.run("kubeadm", "upgrade", "apply", version, "--patches="+patches, "--skip-phases=preflight,addon")
	h.awaitPods(func(pod *v1.Pod) bool { return roleOf(pod) != "kube-scheduler" || pod.Labels["upgraded"] == "true" })

	// A new pod takes the work of the controller manager and the scheduler.
	h.run("kubectl", "delete", "pod", after["web"].Name, "--grace-period=1")
	awaitPage(t, h.awaitPods(func(pod *v1.Pod) bool { return pod.UID != after["web"].UID })["web"])
}

// host is the machine, with its one agent.
type host struct {
	*agent.Agent
	t       *testing.T
	process *child.Process
}

func newHost(t *testing.T) *host {
	binary, err := filepath.Abs(cmp.Or(os.Getenv("E2E_VKUBELET"), "../../vkubelet"))
	expect.NoError(t, err)
	dir, err := agent.TempDir("kubeadm")
	expect.NoError(t, err)
	h := &host{t: t, Agent: &agent.Agent{Binary: binary, Name: nodeName, Dir: dir, FirstUID: agent.RandomFirstUID()}}
	h.Env = append(machine.AgentEnv(),
		"VKUBELET_STATIC_POD_PATH=/etc/kubernetes/manifests",
		// kubeadm has yet to write this file. The agent trades it for a certificate that it renews.
		"KUBECONFIG=", "VKUBELET_BOOTSTRAP_KUBECONFIG=/etc/kubernetes/kubelet.conf",
		// kubeadm waits for a kubelet's /healthz here.
		"VKUBELET_METRICS_ADDR=127.0.0.1:10248",
		"VKUBELET_DISABLE_TAINT=true",
	)
	t.Cleanup(func() {
		if t.Failed() {
			pods, _ := h.Subcommand("pods", "--all-namespaces").CombinedOutput()
			t.Logf("the pods:\n%s\nthe agent's log:\n%s", pods, child.Tail(h.Log(), 100))
			for _, program := range controlPlane() {
				log, _ := h.Subcommand("logs", "--namespace=kube-system", "--tail=10", program+"-"+nodeName).CombinedOutput()
				t.Logf("%s's log:\n%s", program, log)
			}
		}
	})
	return h
}

// boot starts the agent, which ends with the test's namespaces.
func (h *host) boot() {
	var err error
	h.process, err = h.Start()
	expect.NoError(h.t, err)
}

// run runs a program as the cluster's administrator.
func (h *host) run(program string, args ...string) string {
	h.t.Helper()
	ctx, cancel := context.WithTimeout(h.t.Context(), expect.Patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + h.Dir}
	if program == "kubectl" {
		cmd.Env = append(cmd.Env, "KUBECONFIG="+adminConf)
	}
	return harness.Succeed(h.t, cmd)
}

// roleOf returns a control plane program's name, or web.
func roleOf(pod *v1.Pod) string { return pod.Spec.Containers[0].Name }

// awaitPods waits until the Node and all five pods are Ready and as wanted, and returns the pods by role.
func (h *host) awaitPods(wanted func(*v1.Pod) bool) (pods map[string]*v1.Pod) {
	h.t.Helper()
	config, err := clientcmd.BuildConfigFromFlags("", adminConf)
	expect.NoError(h.t, err)
	client, err := kubernetes.NewForConfig(config)
	expect.NoError(h.t, err)
	expect.Eventually(h.t, "the cluster's pods", func(ctx context.Context) error {
		list, err := client.CoreV1().Pods(metav1.NamespaceAll).List(ctx, metav1.ListOptions{})
		if err != nil {
			return err
		}
		pods = map[string]*v1.Pod{}
		for _, pod := range list.Items {
			if harness.Ready(&pod) && wanted(&pod) {
				pods[roleOf(&pod)] = &pod
			}
		}
		if missing := slices.DeleteFunc(append(controlPlane(), "web"), func(role string) bool { return pods[role] != nil }); len(missing) > 0 {
			return fmt.Errorf("%q are not Ready, or not as wanted", missing)
		}
		return h.CheckReady(ctx, client)
	})
	return pods
}

func awaitPage(t *testing.T, pod *v1.Pod) {
	t.Helper()
	client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: 2 * time.Second}
	expect.Eventually(t, "the Deployment's page", func(context.Context) error {
		response, err := client.Get("http://" + pod.Status.PodIP)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		if page, err := io.ReadAll(response.Body); err != nil || string(page) != webPage {
			return cmp.Or(err, fmt.Errorf("got %q", page))
		}
		return nil
	})
}

// saveImages writes one `docker save` archive: the web server, and this machine's
// programs under the names that kubeadm gives the control plane's images.
func saveImages(t *testing.T, names []string) string {
	images := map[name.Tag]oci.Image{}
	add := func(text string, config registry.Config, files registry.Files, lower ...oci.Layer) {
		tag, err := name.NewTag(text)
		expect.NoError(t, err)
		layer, err := files.Zstd()
		expect.NoError(t, err)
		images[tag], err = registry.Image(config, append(lower, layer)...)
		expect.NoError(t, err)
	}
	for _, program := range controlPlane() {
		i := slices.IndexFunc(names, func(text string) bool { return strings.Contains(text, "/"+program+":") })
		if i < 0 {
			t.Fatalf("kubeadm names no image for %s: %q", program, names)
		}
		files, err := registry.Programs(program)
		expect.NoError(t, err)
		add(names[i], registry.Config{}, files)
	}
	busybox, err := registry.Busybox()
	expect.NoError(t, err)
	add(webImage, registry.Config{Cmd: []string{"httpd", "-f", "-h", "/www"}}, registry.Files{"/www/index.html": registry.Text(webPage)}, busybox)

	path := filepath.Join(t.TempDir(), "images.tar")
	expect.NoError(t, tarball.MultiWriteToFile(path, images))
	return path
}
