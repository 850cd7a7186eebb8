package container

import (
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/registry"
)

func imageDefaults(t *testing.T, n node) {
	image := push(t, build(t, registry.Config{
		Entrypoint: []string{"/show", "entrypoint"}, Cmd: []string{"cmd"},
		Env: []string{"PATH=/bin", "A=image", "B=image"}, User: "nobody", WorkingDir: "/made/for/it",
	}, registry.Files{"/show": {Data: []byte("#!/bin/sh\necho $* $A $B $(id -u) $(pwd)\n")}}))

	for want, given := range map[string]v1.Container{
		"entrypoint cmd image image 65534 /made/for/it": {},
		"entrypoint pod image pod 65534 /made/for/it":   {Args: []string{"$(B)"}, Env: []v1.EnvVar{{Name: "B", Value: "pod"}}},
		"command image image 65534 /tmp":                {Command: []string{"/show", "command"}, WorkingDir: "/tmp"},
	} {
		pod := n.pod("")
		given.Name, given.Image = "main", image
		pod.Spec.Containers[0] = given
		n.prints(pod, want)
	}
}

func emptyEntrypoint(t *testing.T, n node) {
	pod := n.podOf(push(t, build(t, registry.Config{Entrypoint: []string{""}, Cmd: []string{"echo", "ran"}}, nil)), "")
	harness.MainOf(pod).Command, harness.MainOf(pod).Args = nil, nil
	n.prints(pod, "ran")
}

func missingCommand(t *testing.T, n node) {
	pod := n.pod("")
	harness.MainOf(pod).Command = []string{"no-such-program"}
	state := harness.StatusOf(n.Await(n.Create(pod), "fail", harness.Finished), "main").State
	expect.Equal(t, "ending", harness.Ending(state), "StartError 128")
	expect.Contains(t, "state", state.String(), "no-such-program")
}

// A new run has a fresh root, and the same volumes and address.
func restart(t *testing.T, n node) {
	pod := n.pod(`[ -e /left ] && echo stale root; touch /left; [ -e /kept/ip ] && { hostname -i | cmp - /kept/ip && echo again; ` + idle + `; }
		hostname -i >/kept/ip; echo first; printf farewell >/dev/termination-log; exit 7`)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	harness.Mount(pod, "kept", emptyDir())
	pod = n.Await(n.Create(pod), "run again", func(pod *v1.Pod) bool { return harness.Restarted(pod) && harness.Ready(pod) })
	last := harness.StatusOf(pod, "main").LastTerminationState
	expect.Equal(t, "the first ending", harness.Ending(last), "Error 7")
	expect.Contains(t, "the first ending", last.String(), "farewell")
	expect.Equal(t, "logs", n.AwaitLogs(pod, "again\n"), "again\n")
	expect.Equal(t, "previous logs", n.Kubectl("logs", "--previous", pod.Name), "first\n")
}

func refusals(t *testing.T, n node) {
	for field, change := range map[string]func(*v1.Pod){
		"nfs": func(p *v1.Pod) {
			harness.Mount(p, "v", v1.VolumeSource{NFS: &v1.NFSVolumeSource{Server: "nfs.test", Path: "/"}})
		},
		"volumeDevices": func(p *v1.Pod) {
			p.Spec.Volumes = append(p.Spec.Volumes, v1.Volume{Name: "disk", VolumeSource: claimed("disk")})
			harness.MainOf(p).VolumeDevices = []v1.VolumeDevice{{Name: "disk", DevicePath: "/dev/disk"}}
		},
		"appArmorProfile": func(p *v1.Pod) {
			p.Spec.SecurityContext.AppArmorProfile = &v1.AppArmorProfile{Type: v1.AppArmorProfileTypeLocalhost, LocalhostProfile: new("not-loaded")}
		},
	} {
		pod := n.pod("true")
		change(pod)
		status := n.Await(n.Create(pod), "be refused", harness.Finished).Status
		expect.Equal(t, field+": phase", status.Phase, v1.PodFailed)
		expect.Contains(t, "message", status.Message, field)
	}
}
