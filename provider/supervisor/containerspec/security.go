package containerspec

import (
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// AllCapabilities is the CapabilityName of ALL.
const AllCapabilities = "CAP_ALL"

// CapabilityName spells a capability as the kernel does, as in CAP_CHOWN.
func CapabilityName(name string) string {
	return "CAP_" + strings.TrimPrefix(strings.ToUpper(name), "CAP_")
}

// DefaultCapabilities are those of a container that neither adds nor drops any.
func DefaultCapabilities() []string {
	return []string{
		"CAP_AUDIT_WRITE", "CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_FSETID", "CAP_KILL", "CAP_MKNOD",
		"CAP_NET_BIND_SERVICE", "CAP_NET_RAW", "CAP_SETFCAP", "CAP_SETGID", "CAP_SETPCAP", "CAP_SETUID", "CAP_SYS_CHROOT",
	}
}

// Capabilities returns those of the available ones that an unprivileged container gets.
func Capabilities(security v1.SecurityContext, available []string) []string {
	asked := ptr.Deref(security.Capabilities, v1.Capabilities{})
	lists := func(list []v1.Capability, name string) bool {
		return slices.ContainsFunc(list, func(c v1.Capability) bool { return CapabilityName(string(c)) == name })
	}
	// A named capability overrides ALL, and drop overrides add.
	return slices.DeleteFunc(slices.Clone(available), func(name string) bool {
		switch {
		case lists(asked.Drop, name):
			return true
		case lists(asked.Add, name):
			return false
		case lists(asked.Drop, AllCapabilities):
			return true
		default:
			return !lists(asked.Add, AllCapabilities) && !slices.Contains(DefaultCapabilities(), name)
		}
	})
}

// MaskedPaths are the kernel's files that a container must not read.
func MaskedPaths() []string {
	return []string{
		"/proc/acpi", "/proc/asound", "/proc/interrupts", "/proc/kcore", "/proc/keys", "/proc/latency_stats",
		"/proc/sched_debug", "/proc/scsi", "/proc/timer_list", "/proc/timer_stats",
		"/sys/devices/virtual/powercap", "/sys/firmware",
	}
}

// ReadOnlyPaths are the kernel's files that a container must not write.
func ReadOnlyPaths() []string {
	return []string{"/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"}
}

// AsksForSELinuxLabel is false for options that ask for no confinement, which is
// what every container gets here. The type spc_t is unconfined at any level.
func AsksForSELinuxLabel(security v1.SecurityContext) bool {
	options := ptr.Deref(security.SELinuxOptions, v1.SELinuxOptions{})
	return options != v1.SELinuxOptions{} && options.Type != "spc_t" && !ptr.Deref(security.Privileged, false)
}
