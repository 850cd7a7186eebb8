package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/machine"
)

// The plugins and settings of vkubelet's own bridge, on a range clear of the cluster's.
const stockNetwork = `{"cniVersion": "0.4.0", "name": "stock", "plugins": [{
	"type": "bridge", "bridge": "stock0", "isGateway": true, "hairpinMode": true,
	"ipam": {"type": "host-local", "dataDir": %q, "ranges": [[{"subnet": "10.245.0.0/24"}]], "routes": [{"dst": "0.0.0.0/0"}]}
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

// The kubelet gets vkubelet's rate limit, in place of its own 50 requests a second,
// and as there, nothing is evicted or collected for want of disk.
const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://%s
volumePluginDir: %q
maxPods: %d
kubeAPIQPS: 1000
kubeAPIBurst: 2000
evictionHard: {memory.available: 1Mi}
imageGCHighThresholdPercent: 100
failSwapOn: false
oomScoreAdj: 0
`

// containerdSocket is in the namespaces' private /run.
const containerdSocket = "/run/containerd/containerd.sock"

func (a *arena) startKubelet(ctx context.Context) (*contender, error) {
	stock := a.programs.stock
	c, err := a.newContender(kubelet, []string{kubelet}, controlplane.Node(kubelet), stock.Kubelet, stock.Containerd, stock.Shim)
	if err != nil {
		return nil, err
	}
	crun, err := exec.LookPath("crun")
	if err != nil {
		return nil, err
	}
	if err := errors.Join(
		shieldHost(), os.Mkdir(c.path("cni"), 0o755),
		os.WriteFile(c.path("cni/stock.conflist"), fmt.Appendf(nil, stockNetwork, c.path("addresses")), 0o644),
		os.WriteFile(c.path("containerd.toml"),
			fmt.Appendf(nil, containerdConfig, c.path("containerd"), a.image, os.Getenv("CNI_PATH"), c.path("cni"), crun), 0o644),
		os.WriteFile(c.path("kubelet.yaml"), fmt.Appendf(nil, kubeletConfig, containerdSocket, c.path("volume-plugins"), maxPods), 0o644),
	); err != nil {
		return nil, err
	}
	containerd, err := a.launch(c, c.command(stock.Containerd, "--config="+c.path("containerd.toml")))
	if err != nil {
		return nil, err
	}
	patient, cancel := context.WithTimeout(ctx, a.stepPatience)
	defer cancel()
	if err := containerd.Await(patient, func(context.Context) error {
		_, err := os.Stat(containerdSocket)
		return err
	}); err != nil {
		return nil, err
	}
	if _, err := a.launch(c, c.command(stock.Kubelet,
		"--config="+c.path("kubelet.yaml"), "--kubeconfig="+c.path("kubeconfig"), "--root-dir="+c.path("root"),
		"--cert-dir="+c.path("pki"), "--hostname-override="+kubelet, "--node-ip="+machine.IP,
	)); err != nil {
		return nil, err
	}
	return c, a.awaitNodes(ctx, c)
}
