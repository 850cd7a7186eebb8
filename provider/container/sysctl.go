//go:build linux

package container

import (
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/node/util/sysctl"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// safeSysctls are those that Kubernetes 1.37 lets every pod set. The kubelet leaves
// some out before Linux 4.15, where they are not in a pod's namespace to be set.
func safeSysctls() []string {
	return []string{
		"kernel.shm_rmid_forced", "net.ipv4.ip_local_port_range", "net.ipv4.ip_local_reserved_ports",
		"net.ipv4.ip_unprivileged_port_start", "net.ipv4.ping_group_range", "net.ipv4.tcp_fin_timeout",
		"net.ipv4.tcp_keepalive_intvl", "net.ipv4.tcp_keepalive_probes", "net.ipv4.tcp_keepalive_time",
		"net.ipv4.tcp_notsent_lowat", "net.ipv4.tcp_rmem", "net.ipv4.tcp_slow_start_after_idle",
		"net.ipv4.tcp_syncookies", "net.ipv4.tcp_wmem",
	}
}

// checkSysctls has the kubelet's reason and wording, which tools look for.
func checkSysctls(pod *v1.Pod, unsafe []string) error {
	for _, asked := range supervisor.PodSecurity(pod).Sysctls {
		name := sysctl.NormalizeName(asked.Name)
		space, _, _ := sysctl.GetNamespace(name)
		allowed := slices.Contains(safeSysctls(), name) || slices.ContainsFunc(unsafe, func(pattern string) bool {
			prefix, open := strings.CutSuffix(sysctl.NormalizeName(pattern), "*")
			return name == prefix || open && strings.HasPrefix(name, prefix)
		})
		var why string
		switch {
		case !allowed:
			why = "not allowlisted"
		case space == sysctl.NetNamespace && pod.Spec.HostNetwork:
			why = "not allowed with host net enabled"
		case space == sysctl.IPCNamespace && pod.Spec.HostIPC:
			why = "not allowed with host ipc enabled"
		case space == sysctl.UnknownNamespace:
			why = "is not in a namespace, so it would be the host's own"
		default:
			continue
		}
		return &provider.Rejection{Reason: "SysctlForbidden", Message: fmt.Sprintf("forbidden sysctl: %q %s", name, why), Local: !allowed}
	}
	return nil
}

// podSysctls start with those by which current runtimes let a pod bind any port
// and ping without privileges.
func podSysctls(pod *v1.Pod) []v1.Sysctl {
	var defaults []v1.Sysctl
	if !pod.Spec.HostNetwork {
		defaults = []v1.Sysctl{
			{Name: "net.ipv4.ip_unprivileged_port_start", Value: "0"},
			{Name: "net.ipv4.ping_group_range", Value: "0 2147483647"},
		}
	}
	return append(defaults, supervisor.PodSecurity(pod).Sysctls...)
}
