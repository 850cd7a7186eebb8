package container

import (
	"fmt"
	"regexp"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/registry"
)

// own is a script that prints a field of its process's status.
func own(field string) string {
	return fmt.Sprintf(`echo $(sed -n 's/^%s://p' /proc/self/status); `, field)
}

// access is a script that prints whether the topmost mount at a path is ro or rw.
func access(path string) string {
	return fmt.Sprintf(`awk '$2 == "%s" { mode = substr($4, 1, 2) } END { print mode ? mode : "none" }' /proc/mounts; `, path)
}

func usersAndGroups(t *testing.T, n node) {
	image := push(t, build(t, registry.Config{User: "app"}, registry.Files{
		"/etc/passwd": registry.Text("app:x:1000:1001::/home/app:/bin/sh\n"),
		"/etc/group":  registry.Text("app:x:1001:\nextra:x:1002:app\n"),
	}))
	script := `echo $(id -u) $(id -g) $HOME; ` + own("Groups")
	n.prints(n.podOf(image, script), "1000 1001 /home/app", "1001 1002")

	pod := n.podOf(image, script+`touch /data/new; stat -c %g /data/new; echo reopened >/dev/stdout`)
	harness.Mount(pod, "data", emptyDir())
	pod.Spec.SecurityContext = &v1.PodSecurityContext{
		RunAsUser: new(int64(5)), RunAsGroup: new(int64(6)), FSGroup: new(int64(7)), SupplementalGroups: []int64{8},
	}
	harness.MainOf(pod).SecurityContext.RunAsUser = new(int64(1000))
	n.prints(pod, "1000 6 /home/app", "6 7 8 1002", "7", "reopened")

	pod = n.podOf(image, own("Groups"))
	pod.Spec.SecurityContext.SupplementalGroupsPolicy = new(v1.SupplementalGroupsPolicyStrict)
	n.prints(pod, "1001")
}

func runAsNonRoot(t *testing.T, n node) {
	pod := n.pod("true")
	pod.Spec.SecurityContext.RunAsNonRoot = new(true)
	expect.Contains(t, "message", n.waits(n.Create(pod), "CreateContainerConfigError"), "image will run as root")
}

func capabilities(_ *testing.T, n node) {
	for want, asked := range map[string]*v1.Capabilities{
		"00000000a80425fb": nil,
		"00000000a80415fb": {Add: []v1.Capability{"NET_ADMIN"}, Drop: []v1.Capability{"NET_RAW"}},
		"0000000000000001": {Add: []v1.Capability{"CHOWN"}, Drop: []v1.Capability{"ALL"}},
	} {
		pod := n.pod(own("CapEff") + own("CapBnd"))
		harness.MainOf(pod).SecurityContext.Capabilities = asked
		n.prints(pod, want, want)
	}
}

func confinement(_ *testing.T, n node) {
	script := own("NoNewPrivs") + access("/") + access("/proc/sys") + access("/sys") +
		`ls /sys/firmware | wc -l; cat /proc/keys /proc/timer_list 2>/dev/null | wc -c; find /dev -type b | wc -l`
	n.prints(n.pod(script), "0", "rw", "ro", "ro", "0", "0", "0")

	pod := n.pod(script)
	harness.MainOf(pod).SecurityContext = &v1.SecurityContext{AllowPrivilegeEscalation: new(false), ReadOnlyRootFilesystem: new(true)}
	n.prints(pod, "1", "ro", "ro", "ro", "0", "0", "0")
}

func privileged(t *testing.T, n node) {
	all := regexp.MustCompile(`CapBnd:\s*(\w+)`).FindStringSubmatch(read(t, "/proc/self/status"))[1]
	pod := n.pod(own("CapEff") + access("/proc/sys") + access("/sys") + `mount -t tmpfs tmpfs /tmp && ls /dev/kmsg`)
	harness.MainOf(pod).SecurityContext.Privileged = new(true)
	n.prints(pod, all, "none", "rw", "/dev/kmsg")
}

func seccomp(t *testing.T, n node) {
	n.write("seccomp/no-mkdir.json",
		`{"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}]}`)
	under := func(kind v1.SeccompProfileType, file *string) *v1.Pod {
		pod := n.pod(own("Seccomp") + `mkdir /tmp/new 2>/dev/null && echo made || echo denied`)
		pod.Spec.SecurityContext.SeccompProfile = &v1.SeccompProfile{Type: kind, LocalhostProfile: file}
		return pod
	}
	inherited := regexp.MustCompile(`Seccomp:\s*(\d)`).FindStringSubmatch(read(t, "/proc/self/status"))[1]
	n.prints(under(v1.SeccompProfileTypeUnconfined, nil), inherited, "made")
	n.prints(under(v1.SeccompProfileTypeRuntimeDefault, nil), "2", "made")
	n.prints(under(v1.SeccompProfileTypeLocalhost, new("no-mkdir.json")), "2", "denied")
	missing := n.Create(under(v1.SeccompProfileTypeLocalhost, new("missing.json")))
	expect.Contains(t, "event", n.AwaitEvent(missing, "Failed").Message, "missing.json")
}

func sysctls(t *testing.T, n node) {
	const files = "/proc/sys/net/ipv4/tcp_fin_timeout /proc/sys/kernel/msgmax"
	before := read(t, "/proc/sys/net/ipv4/tcp_fin_timeout")
	pod := n.pod("cat " + files + " /proc/sys/net/ipv4/tcp_notsent_lowat /proc/sys/net/ipv4/tcp_slow_start_after_idle")
	pod.Spec.SecurityContext.Sysctls = []v1.Sysctl{
		{Name: "net.ipv4.tcp_fin_timeout", Value: "17"}, {Name: "kernel.msgmax", Value: "4242"},
		{Name: "net.ipv4.tcp_notsent_lowat", Value: "16384"}, {Name: "net.ipv4.tcp_slow_start_after_idle", Value: "0"},
	}
	n.prints(pod, "17", "4242", "16384", "0")
	expect.Equal(t, "the node's own value", read(t, "/proc/sys/net/ipv4/tcp_fin_timeout"), before)

	pod = n.pod("true")
	pod.Spec.SecurityContext.Sysctls = []v1.Sysctl{{Name: "net.core.somaxconn", Value: "99"}}
	expect.Equal(t, "reason", n.Await(n.Create(pod), "be refused", harness.Finished).Status.Reason, "SysctlForbidden")
}
