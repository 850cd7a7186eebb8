package upgrade

import (
	"fmt"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/vkubelet/vkubelet/e2e/harness"
)

const (
	// enterRoot lets a script name its volumes in one way under both providers.
	enterRoot = `cd "$CONTAINER_SANDBOX_MOUNT_POINT/"; `
	// idle runs until it is asked to stop, even as PID 1.
	idle = "trap 'exit 0' TERM; idle"
	// inputs is the name of the ConfigMap and of the Secret.
	inputs = "inputs"
)

// container notes each of its starts under its pod's name and its own.
func (n node) container(pod, name, script string) v1.Container {
	container := n.Container(name, fmt.Sprintf("%snote %s-%s started; %s", enterRoot, pod, name, script))
	if n.containers {
		container.Image = setup.busybox
		container.VolumeMounts = []v1.VolumeMount{{Name: "scratch", MountPath: n.Scratch("")}}
	}
	return container
}

func (n node) pod(name string, policy v1.RestartPolicy, script string) *v1.Pod {
	pod := n.Pod(name, "")
	pod.Spec.RestartPolicy, pod.Spec.Containers[0] = policy, n.container(name, "main", script)
	if n.containers {
		pod.Spec.Volumes = []v1.Volume{{Name: "scratch", VolumeSource: v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: n.Scratch("")}}}}
	}
	return pod
}

// server has one of everything. A file in its emptyDir makes it unready, and another
// fails its liveness probe once the test releases "doom".
func (n node) server(name string, hostPort int32) *v1.Pod {
	script := "rm -f kept/doomed; echo before; (await away; echo meanwhile; note spoke yes; await back; echo after) & trap 'exit 7' TERM; idle"
	if n.containers {
		script = "echo served >/tmp/index.html; httpd -h /tmp; " + script
	}
	pod := n.pod(name, v1.RestartPolicyAlways, script)
	pod.Spec.InitContainers = []v1.Container{n.container(name, "init", "echo prepared | tee kept/file >part/file; echo initialised")}

	harness.Mount(pod, "config", harness.ConfigMapVolume(inputs))
	harness.Mount(pod, "secret", harness.SecretVolume(inputs))
	harness.Mount(pod, "projected", v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{
		{ServiceAccountToken: &v1.ServiceAccountTokenProjection{Path: "token"}},
		{ConfigMap: &v1.ConfigMapProjection{LocalObjectReference: harness.Ref(inputs)}},
	}}})
	harness.Mount(pod, "kept", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
	main := harness.MainOf(pod)
	for _, c := range []*v1.Container{&pod.Spec.InitContainers[0], main} {
		c.VolumeMounts = append(c.VolumeMounts, v1.VolumeMount{Name: "kept", MountPath: "/part", SubPath: "part"})
	}
	main.VolumeMounts = append(main.VolumeMounts, v1.VolumeMount{Name: "config", MountPath: "/single", SubPath: "key"})

	main.Resources.Limits = v1.ResourceList{v1.ResourceCPU: resource.MustParse("300m"), v1.ResourceMemory: resource.MustParse("64Mi")}
	main.Resources.Requests = v1.ResourceList{v1.ResourceCPU: resource.MustParse("10m")}
	main.StartupProbe = probe(v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Port: intstr.FromInt32(n.port)}})
	main.StartupProbe.FailureThreshold = 600
	main.ReadinessProbe = probe(v1.ProbeHandler{Exec: harness.Hook(enterRoot + "[ ! -e kept/unready ]").Exec})
	main.LivenessProbe = probe(v1.ProbeHandler{Exec: harness.Hook(enterRoot + `[ ! -e kept/doomed ] || [ ! -e "$SCRATCH/doom" ]`).Exec})
	if n.containers {
		main.Ports = []v1.ContainerPort{{ContainerPort: n.port, HostPort: hostPort}}
	}
	return pod
}

func probe(handler v1.ProbeHandler) *v1.Probe {
	return &v1.Probe{ProbeHandler: handler, PeriodSeconds: 1, TimeoutSeconds: 600, FailureThreshold: 1}
}

// sharer has two containers in one PID namespace. The first run of main ends when it is told to.
func (n node) sharer() *v1.Pod {
	pod := n.pod("sharer", v1.RestartPolicyAlways, `[ -e "$SCRATCH/again" ] || { await again; exit 5; }; `+idle)
	pod.Spec.ShareProcessNamespace = new(true)
	pod.Spec.Containers = append(pod.Spec.Containers, n.container(pod.Name, "other", "note other-pid $$; "+idle))
	if n.containers {
		harness.Mount(pod, "memory", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory}})
	}
	return pod
}
