package main

import (
	"bytes"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

//go:embed flannel.yaml
var flannelManifest string

const kubeadmConfig = `apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: %s}
nodeRegistration: {name: machine, criSocket: "unix:///none"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: %s
imageRepository: %s
dns: {imageTag: local}
networking: {podSubnet: %s, serviceSubnet: 10.96.0.0/16}
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
# The size of the table belongs to the real machine, not to a namespace. Zero leaves it alone.
conntrack: {maxPerCore: 0}
`

type addOnPrograms struct {
	kubeadm, kubeProxy, coreDNS string
	flannel                     tools.Flannel
}

func installAddOns(ctx context.Context, modules string) (p addOnPrograms, err error) {
	if err := tools.CheckContainers(slices.Concat(dnsPrograms(), firewallPrograms(), []string{"ip", "nsenter", "unshare"})...); err != nil {
		return p, fmt.Errorf("for the network tests, %w", err)
	}
	// flannel does not start without it.
	if _, err := os.Stat("/proc/sys/net/bridge"); err != nil {
		return p, errors.New("for the network tests, load the kernel's module br_netfilter")
	}
	var errs [4]error
	p.kubeadm, errs[0] = tools.InstallKubeadm(ctx, modules, os.Stderr)
	p.kubeProxy, errs[1] = tools.InstallKubeProxy(ctx, modules, os.Stderr)
	p.coreDNS, errs[2] = tools.InstallCoreDNS(ctx, os.Stderr)
	p.flannel, errs[3] = tools.InstallFlannel(ctx, modules, os.Stderr)
	return p, errors.Join(errs[:]...)
}

// addOns runs flannel, kube-proxy and CoreDNS as pods.
type addOns struct {
	programs    addOnPrograms
	kubectlPath string
	cluster     *controlplane.ControlPlane
	// version is the cluster's.
	version string
}

func (a addOns) install(ctx context.Context) error {
	manifests, err := a.kubeadmManifests(ctx)
	if err != nil {
		return err
	}
	flannel := strings.NewReplacer("${REGISTRY}", registryAddress, "${CLUSTER_CIDR}", a.cluster.ClusterCIDR()).Replace(flannelManifest)
	apply := a.kubectl(ctx, "apply", "--filename=-")
	apply.Stdin = strings.NewReader(manifests + flannel)
	return run(apply)
}

func (a addOns) kubeadmManifests(ctx context.Context) (string, error) {
	config := filepath.Join(os.TempDir(), "kubeadm.yaml")
	if err := os.WriteFile(config, fmt.Appendf(nil, kubeadmConfig, machine.IP, a.version, registryAddress, a.cluster.ClusterCIDR()), 0o644); err != nil {
		return "", err
	}
	var manifests, stderr bytes.Buffer
	for _, name := range []string{"kube-proxy", "coredns"} {
		cmd := exec.CommandContext(ctx, a.programs.kubeadm, "init", "phase", "addon", name,
			"--print-manifest", "--config="+config, "--kubeconfig="+a.cluster.Kubeconfig)
		cmd.Env, cmd.Stdout, cmd.Stderr = []string{"HOME=" + os.TempDir()}, &manifests, &stderr
		if err := cmd.Run(); err != nil {
			return "", fmt.Errorf("kubeadm: %w\n%s", err, &stderr)
		}
		manifests.WriteString("\n---\n")
	}
	// This CoreDNS is too old to exempt the cluster's own names from its cache, so it gets none.
	return regexp.MustCompile(`cache 30 \{[^}]*\}`).ReplaceAllString(manifests.String(), ""), nil
}

// await returns once all their pods are Ready.
func (a addOns) await(ctx context.Context) error {
	for _, workload := range []struct{ namespace, name string }{
		{"kube-system", "daemonset/kube-proxy"}, {"kube-flannel", "daemonset/flannel"}, {"kube-system", "deployment/coredns"},
	} {
		if err := run(a.kubectl(ctx, "rollout", "status", "--namespace="+workload.namespace, workload.name)); err != nil {
			return fmt.Errorf("waiting for %s: %w", workload.name, err)
		}
	}
	return nil
}

// dump saves their objects, events and logs.
func (a addOns) dump(ctx context.Context, dir string) error {
	return run(a.kubectl(ctx, "cluster-info", "dump", "--namespaces=kube-system,kube-flannel", "--output=yaml", "--output-directory="+dir))
}

func (a addOns) kubectl(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, a.kubectlPath, args...)
	cmd.Env = []string{"KUBECONFIG=" + a.cluster.Kubeconfig, "HOME=" + os.TempDir()}
	return cmd
}
