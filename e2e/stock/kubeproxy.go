package stock

import "github.com/vkubelet/vkubelet/e2e/controlplane"

// KubeProxyFlags run kube-proxy for a node in a network namespace, and change nothing outside that.
func KubeProxyFlags(cluster *controlplane.ControlPlane, kubeconfig, node string) []string {
	return []string{
		"--kubeconfig=" + kubeconfig, "--hostname-override=" + node, "--cluster-cidr=" + cluster.ClusterCIDR(),
		"--iptables-min-sync-period=0", "--oom-score-adj=0",
		// The size of the table belongs to the real machine, not to a namespace. Zero leaves a setting alone.
		"--conntrack-max-per-core=0", "--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0",
	}
}
