package vm

import (
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

const (
	// reportProfile is for a container with SYS_ADMIN, in which only the profile can deny the mount.
	reportProfile = "echo $(cat /proc/self/attr/current) $(mount -t tmpfs tmpfs /tmp 2>/dev/null && echo mounted || echo denied)"
	confined      = "vkubelet-default (enforce) denied\n"
)

func (s *story) appArmor(t *testing.T) {
	const (
		free  = "unconfined mounted\n"
		local = "profile late flags=(attach_disconnected) { capability, file, network, signal, mount, }"
	)
	under := func(kind v1.AppArmorProfileType, name *string) v1.SecurityContext {
		return v1.SecurityContext{AppArmorProfile: &v1.AppArmorProfile{Type: kind, LocalhostProfile: name}}
	}
	cases := []struct {
		pod      string
		security v1.SecurityContext
		want     string
	}{
		{"no-profile", v1.SecurityContext{}, confined},
		{"runtime-default", under(v1.AppArmorProfileTypeRuntimeDefault, nil), confined},
		{"unconfined", under(v1.AppArmorProfileTypeUnconfined, nil), free},
		{"privileged", v1.SecurityContext{Privileged: new(true)}, free},
		{"localhost", under(v1.AppArmorProfileTypeLocalhost, new("late")), "late (enforce) mounted\n"},
	}
	deletion := []string{"delete", "pod"}
	for _, c := range cases {
		pod := newPod("container", c.pod, "trap 'exit 0' TERM; "+reportProfile+"; idle")
		c.security.Capabilities = &v1.Capabilities{Add: []v1.Capability{"SYS_ADMIN"}}
		harness.MainOf(pod).SecurityContext = &c.security
		s.create(t, pod)
		deletion = append(deletion, c.pod)
	}

	s.awaitPod(t, "localhost", "wait for its profile", func(pod *v1.Pod) bool {
		waiting := harness.StatusOf(pod, "main").State.Waiting
		return waiting != nil && strings.Contains(waiting.Message, "apparmor profile not found late")
	})
	s.vm.run(t, "echo '"+local+"' | /sbin/apparmor_parser --replace --skip-cache")

	for _, c := range cases {
		s.awaitLogs(t, c.pod, c.want)
		s.awaitPod(t, c.pod, "be Ready", harness.Ready)
		expect.Equal(t, "an exec in "+c.pod, s.exec(t, c.pod, reportProfile), c.want)
	}
	const usual = "sleep 100 & kill $! && echo 1000 >/proc/self/oom_score_adj && readlink /proc/1/cwd >/dev/null && echo allowed"
	expect.Equal(t, "what programs do to their own processes", s.exec(t, "no-profile", usual), "allowed\n")
	s.kubectl(t, deletion...)
}
