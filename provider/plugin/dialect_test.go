package plugin

import (
	"errors"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/providertest"
)

// send returns the pod as /create gets it, or its refusal.
func send(t *testing.T, d Dialect, pod *v1.Pod) (*v1.Pod, error) {
	opts := optionsFor(t, "unix:///s")
	opts.Dialect = d
	if err := opts.check(pod); err != nil {
		return nil, err
	}
	request, err := d.resolve(t.Context(), pod, &providertest.Inputs{})
	if err != nil {
		return nil, err
	}
	return request.Pod, nil
}

func mustResolve(t *testing.T, d Dialect, pod *v1.Pod) *v1.Pod {
	t.Helper()
	sent, err := send(t, d, pod)
	if err != nil {
		t.Fatal(err)
	}
	return sent
}

func edited(edit func(*v1.PodSpec, *v1.Container)) *v1.Pod {
	pod := newPod()
	edit(&pod.Spec, &pod.Spec.Containers[0])
	return pod
}

func TestDollarsArriveWhole(t *testing.T) {
	const value = "pa$$word $(A) $(date) $"
	pod := edited(func(_ *v1.PodSpec, c *v1.Container) {
		c.Env, c.Command, c.Args = []v1.EnvVar{{Name: "A", Value: "a"}, {Name: "B", Value: value}}, []string{value}, []string{value}
	})
	for _, d := range []Dialect{Slurm, Kubernetes, Plain} {
		c := mustResolve(t, d, pod).Spec.Containers[0]
		for _, got := range []string{c.Env[1].Value, c.Command[0], c.Args[0]} {
			if d == Kubernetes {
				got = provider.Expand(got, func(name string) (string, bool) { return "a", name == "A" })
			}
			if got != value {
				t.Errorf("%s: got %q", d, got)
			}
		}
	}
}

func TestDialectsRefuseWhatWouldGoWrong(t *testing.T) {
	withModes := func(modes ...*int32) *v1.Pod {
		source := &v1.SecretVolumeSource{SecretName: "keys"}
		for _, mode := range modes {
			source.Items = append(source.Items, v1.KeyToPath{Mode: mode})
		}
		return withVolume(newPod(), "keys", v1.VolumeSource{Secret: source})
	}
	withArg := func(arg string) *v1.Pod {
		return edited(func(_ *v1.PodSpec, c *v1.Container) { c.Env, c.Args = []v1.EnvVar{{Name: "A"}}, []string{arg} })
	}
	withProbe := func(handler v1.ProbeHandler) *v1.Pod {
		return edited(func(_ *v1.PodSpec, c *v1.Container) { c.ReadinessProbe = &v1.Probe{ProbeHandler: handler} })
	}
	spaced := withMounts(emptyDir("").VolumeSource, "")
	spaced.Spec.Containers[0].VolumeMounts[0].MountPath = "/my data"
	longName := newPod()
	longName.Name = strings.Repeat("n", 64)
	private := new(int32(0o600))

	for i, c := range []struct {
		pod      *v1.Pod
		field    string
		refusers []Dialect
	}{
		{withEnv(v1.EnvVar{Name: "P", Value: "hunter$$2"}), "containers[0].env: P has a $", []Dialect{Portable}},
		{withArg("$(A)"), "containers[0].args[0]", []Dialect{Portable}},
		{withArg("$A $(date) $"), "", nil},
		{withEnv(v1.EnvVar{Name: "HOME"}), "containers[0].env", []Dialect{Portable, Slurm}},
		{withEnv(v1.EnvVar{Name: "log.level"}), "containers[0].env", []Dialect{Slurm}},
		{withMounts(emptyDir("").VolumeSource, "", "a"), "volumeMounts[1].subPath", []Dialect{Portable, Slurm}},
		{withMounts(emptyDir("").VolumeSource, "a/b", "a"), "volumeMounts[0].subPath", []Dialect{Portable, Slurm}},
		{spaced, "volumeMounts[0]", []Dialect{Portable, Slurm}},
		{withMounts(v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: "/data"}}, ""), "volumes[0].hostPath", []Dialect{Portable, Kubernetes}},
		{withModes(private, private), "", nil},
		{withModes(private, nil), "volumes[0].secret", []Dialect{Plain}},
		{edited(func(_ *v1.PodSpec, c *v1.Container) { c.WorkingDir = "/work" }), "workingDir", []Dialect{Portable, Slurm, Kubernetes}},
		{withProbe(v1.ProbeHandler{Exec: &v1.ExecAction{}}), "readinessProbe", []Dialect{Kubernetes}},
		{withProbe(v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{}}), "readinessProbe", []Dialect{Slurm, Kubernetes}},
		{longName, "metadata.name", []Dialect{Kubernetes}},
	} {
		for _, d := range []Dialect{Portable, Slurm, Kubernetes, Plain} {
			_, err := send(t, d, c.pod)
			refusal, refused := errors.AsType[*provider.Rejection](err)
			if refused != slices.Contains(c.refusers, d) || refused && (!refusal.Local || !strings.Contains(refusal.Message, c.field) ||
				strings.Contains(refusal.Message, "hunter") || strings.Contains(refusal.Message, setDialect) != (d == Portable)) {
				t.Errorf("pod %d, dialect %q: got %v", i, d, err)
			}
		}
	}
	if got := mustResolve(t, Plain, withModes(private, private)).Spec.Volumes[0].Secret.DefaultMode; *got != *private {
		t.Errorf("the items' one mode became %o", *got)
	}
}

func TestPortableWarnsOfWhatMayBeIgnored(t *testing.T) {
	_, agent := setUp(t)
	agent.Start(edited(func(_ *v1.PodSpec, c *v1.Container) { c.TTY = true })).AwaitReady()
	if events := eventsOf(agent, reasonUnsupported); len(events) != 1 || !strings.Contains(events[0].Message, "spec.containers[0].tty") {
		t.Errorf("got %+v", events)
	}
}

func TestKubernetesPluginGetsTheUserAndNoRemoteToken(t *testing.T) {
	sent := mustResolve(t, Kubernetes, edited(func(spec *v1.PodSpec, _ *v1.Container) {
		spec.SecurityContext, spec.PriorityClassName = &v1.PodSecurityContext{RunAsUser: new(int64(7))}, "home"
	}))
	c := sent.Spec.Containers[0]
	if *c.SecurityContext.RunAsUser != 7 || sent.Spec.PriorityClassName != "" || c.VolumeMounts[0].MountPath != tokenDir || volumeOf(sent, c.VolumeMounts[0]).EmptyDir == nil {
		t.Errorf("got %+v", sent.Spec)
	}
}

func TestSlurmJobIsAsLargeAsThePod(t *testing.T) {
	amounts := func(cpu, memory string) v1.ResourceList {
		return v1.ResourceList{v1.ResourceCPU: resource.MustParse(cpu), v1.ResourceMemory: resource.MustParse(memory)}
	}
	requests := v1.ResourceRequirements{Requests: amounts("4", "2Gi")}
	for _, c := range []struct {
		each            []v1.ResourceRequirements
		pod             *v1.ResourceRequirements
		flags           string
		cpus, mebibytes int64
	}{
		{each: []v1.ResourceRequirements{requests}, cpus: 4, mebibytes: 2048},
		{each: []v1.ResourceRequirements{{Requests: amounts("1", "1Gi"), Limits: amounts("2", "3Gi")}}, cpus: 2, mebibytes: 3072},
		{each: []v1.ResourceRequirements{requests, {}, {Limits: amounts("500m", "1Gi")}}, cpus: 5, mebibytes: 3072},
		{each: []v1.ResourceRequirements{{Limits: amounts("1", "1.1Gi")}}, cpus: 1, mebibytes: 1127},
		{each: []v1.ResourceRequirements{{}}, pod: &requests, cpus: 4, mebibytes: 2048},
		{each: []v1.ResourceRequirements{requests}, flags: "-p big --mem=8G", cpus: 4},
	} {
		pod := newPod()
		pod.Annotations, pod.Spec.Resources, pod.Spec.Containers = map[string]string{slurmFlags: c.flags}, c.pod, nil
		for _, resources := range c.each {
			pod.Spec.Containers = append(pod.Spec.Containers, v1.Container{Resources: resources})
		}
		// This is how the plugin reads a pod.
		var cpus, mebibytes int64
		for _, sent := range mustResolve(t, Portable, pod).Spec.Containers {
			bytes, _ := sent.Resources.Limits.Memory().AsInt64()
			cpus, mebibytes = max(cpus, sent.Resources.Limits.Cpu().Value()), max(mebibytes, bytes>>20)
		}
		if cpus != c.cpus || mebibytes != c.mebibytes {
			t.Errorf("%+v: got %d CPUs and %d MiB", c, cpus, mebibytes)
		}
	}
}
