// Package stock runs an ordinary node, the kubelet with containerd, inside machine.Run.
// A machine has room for one, and so has each isolated host within it.
package stock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

// The plugins and settings of vkubelet's own bridge, on the node's pod range.
const networkConfig = `{"cniVersion": "0.4.0", "name": "stock", "plugins": [{
	"type": "bridge", "bridge": "stock0", "isGateway": true, "hairpinMode": true,
	"ipam": {"type": "host-local", "dataDir": %q, "ranges": [[{"subnet": %q}]], "routes": [{"dst": "0.0.0.0/0"}]}
}]}`

const containerdConfig = `version = 2
root = %q
# That one would make a folder in /opt.
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = %q
# Not every root may lower the score.
restrict_oom_score_adj = true

[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = %q
conf_dir = %q

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.BinaryName = %q
`

const plainRegistryConfig = `
[plugins."io.containerd.grpc.v1.cri".registry.mirrors.%[1]q]
endpoint = ["http://%[1]s"]
`

// The kubelet gets vkubelet's rate limit, in place of its own 50 requests a second,
// and as there, nothing is evicted or collected for want of disk.
const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://%s
volumePluginDir: %q
authentication: {x509: {clientCAFile: %q}}
maxPods: %d
syncFrequency: %s
kubeAPIQPS: 1000
kubeAPIBurst: 2000
evictionHard: {memory.available: 1Mi}
imageGCHighThresholdPercent: 100
failSwapOn: false
oomScoreAdj: 0
`

// containerdSocket is in the namespaces' private /run.
const containerdSocket = "/run/containerd/containerd.sock"

// Node describes a stock node.
type Node struct {
	Programs tools.StockNode
	Name     string
	// Dir belongs to this node alone.
	Dir string
	// Runtime is an OCI runtime on PATH.
	Runtime    string
	PauseImage string
	// MaxPods and SyncPeriod are the kubelet's defaults if zero.
	MaxPods    int
	SyncPeriod time.Duration
	// PodCIDR is by default a range clear of the cluster's.
	PodCIDR string
	// AddOnNetwork leaves the pods' network to an add-on, which has the usual folders for it.
	AddOnNetwork bool
	// IP is by default the machine's.
	IP string
	// PlainRegistry is the host and port of one more registry without TLS, besides those on loopback.
	PlainRegistry string
	// KubeletFlags are added to the usual ones.
	KubeletFlags []string
	// Launch starts a program. The caller thus chooses where it logs, and when it stops.
	Launch func(*exec.Cmd) (*child.Process, error)
}

// Start runs containerd and then the kubelet, which it returns. It does not wait for the Node.
func (n Node) Start(ctx context.Context, cluster *controlplane.ControlPlane) (*child.Process, error) {
	if err := n.Configure(cluster); err != nil {
		return nil, err
	}
	return n.StartConfigured(ctx)
}

// StartConfigured is the rest of Start, for a process other than the one that called Configure.
func (n Node) StartConfigured(ctx context.Context) (*child.Process, error) {
	if err := shieldHost(); err != nil {
		return nil, err
	}
	containerd, err := n.run(n.Programs.Containerd, "--config="+n.path("containerd.toml"))
	if err != nil {
		return nil, err
	}
	if err := containerd.Await(ctx, func(context.Context) error {
		_, err := os.Stat(containerdSocket)
		return err
	}); err != nil {
		return nil, err
	}
	return n.run(n.Programs.Kubelet, append([]string{
		"--config=" + n.path("kubelet.yaml"), "--kubeconfig=" + n.path("kubeconfig"), "--root-dir=" + n.path("root"),
		"--cert-dir=" + n.path("pki"), "--hostname-override=" + n.Name, "--node-ip=" + cmp.Or(n.IP, machine.IP),
	}, n.KubeletFlags...)...)
}

// Configure writes the node's settings and credentials.
func (n Node) Configure(cluster *controlplane.ControlPlane) error {
	runtime, err := exec.LookPath(n.Runtime)
	if err != nil {
		return err
	}
	credentials, err := cluster.Config(controlplane.Node(n.Name))
	if err != nil {
		return err
	}
	plugins, networks := os.Getenv("CNI_PATH"), n.path("cni")
	if n.AddOnNetwork {
		plugins, networks = "/opt/cni/bin", "/etc/cni/net.d"
	}
	containerd := fmt.Appendf(nil, containerdConfig, n.path("containerd"), n.PauseImage, plugins, networks, runtime)
	if n.PlainRegistry != "" {
		containerd = fmt.Appendf(containerd, plainRegistryConfig, n.PlainRegistry)
	}
	write := func(name string, content []byte) error { return os.WriteFile(n.path(name), content, 0o644) }
	return errors.Join(
		os.MkdirAll(n.path("cni"), 0o755),
		controlplane.WriteKubeconfig(n.path("kubeconfig"), credentials),
		write("ca.crt", cluster.CA.PEM),
		write("cni/stock.conflist", fmt.Appendf(nil, networkConfig, n.path("addresses"), cmp.Or(n.PodCIDR, "10.245.0.0/24"))),
		write("containerd.toml", containerd),
		write("kubelet.yaml", fmt.Appendf(nil, kubeletConfig, containerdSocket, n.path("volume-plugins"), n.path("ca.crt"), n.MaxPods, n.SyncPeriod)),
	)
}

func (n Node) run(program string, args ...string) (*child.Process, error) {
	cmd := exec.Command(program, args...)
	cmd.Dir = n.Dir
	// containerd looks for its shim on PATH.
	cmd.Env = []string{"HOME=" + n.Dir, "PATH=" + filepath.Dir(n.Programs.Shim) + string(filepath.ListSeparator) + os.Getenv("PATH")}
	return n.Launch(cmd)
}

func (n Node) path(name string) string { return filepath.Join(n.Dir, name) }
