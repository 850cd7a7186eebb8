// Package sysctls checks and sets the sysctls of a pod's namespaces.
package sysctls

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/node/util/sysctl"

	"github.com/vkubelet/vkubelet/provider"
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

// Check refuses forbidden sysctls with the kubelet's reason and wording, which tools look for.
// unsafe has the names or patterns that are allowed besides the safe ones.
func Check(pod *v1.Pod, unsafe []string) error {
	if pod.Spec.SecurityContext == nil {
		return nil
	}
	for _, asked := range pod.Spec.SecurityContext.Sysctls {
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

// Write sets a sysctl, whose name is in the dotted form, in the namespaces of the calling thread.
func Write(name, value string) error {
	// In the dotted form a slash stands for a dot, as in net.ipv4.conf.eth0/100.rp_filter.
	path := strings.NewReplacer(".", "/", "/", ".").Replace(name)
	if !fs.ValidPath(path) {
		return errors.New("the name is not valid")
	}
	file, err := os.OpenFile("/proc/sys/"+path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	// The kernel ignores an empty write, but takes an empty line for a value.
	_, err = file.WriteString(value + "\n")
	return errors.Join(err, file.Close())
}
