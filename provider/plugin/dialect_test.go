package plugin

import (
	"errors"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/providertest"
)

// send returns the pod as /create gets it, or its refusal.
func send(t *testing.T, d Dialect, pod *v1.Pod) (*v1.Pod, error) {
	opts := settingsFor(t, "unix:///s")
	if err := opts.check(d, pod); err != nil {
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
				got = podspec.Expand(got, func(name string) (string, bool) { return "a", name == "A" })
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
	longName.Name = strings.Repeat("n", 62)
	private := new(int32(0o600))

	for i, c := range []struct {
		pod      *v1.Pod
		field    string
		refusers []Dialect
	}{
		{withEnv(v1.EnvVar{Name: "P", Value: "hunter$$2"}), "containers[0].env: P has a $", []Dialect{Portable}},
		{withArg("$(A)"), "containers[0].args[0]", []Dialect{Portable}},
		{withArg("$A $(date) $"), "", nil},
		{withEnv(v1.EnvVar{Name: "HOME"}), "containers[0].env", []Dialect{Slurm}},
		{withEnv(v1.EnvVar{Name: "KEY", Value: "hunter\r\n2"}), "containers[0].env", []Dialect{Slurm}},
		{withEnv(v1.EnvVar{Name: "log.level"}), "containers[0].env", []Dialect{Slurm}},
		{withMounts(emptyDir("").VolumeSource, "", "a"), "volumeMounts[1].subPath", []Dialect{Portable, Slurm}},
		{withMounts(emptyDir("").VolumeSource, "a/b", "a"), "volumeMounts[0].subPath", []Dialect{Portable, Slurm}},
		{spaced, "volumeMounts[0]", []Dialect{Slurm}},
		{withMounts(v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: "/data"}}, ""), "volumes[0].hostPath", []Dialect{Kubernetes}},
		{withModes(private, private), "", nil},
		{withModes(private, nil), "volumes[0].secret", []Dialect{Plain}},
		{edited(func(_ *v1.PodSpec, c *v1.Container) { c.WorkingDir = "/work" }), "workingDir", []Dialect{Slurm, Kubernetes}},
		{withProbe(v1.ProbeHandler{Exec: &v1.ExecAction{}}), "readinessProbe", []Dialect{Kubernetes}},
		{withProbe(v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{}}), "readinessProbe", []Dialect{Slurm, Kubernetes}},
		{edited(func(spec *v1.PodSpec, _ *v1.Container) {
			spec.SecurityContext = &v1.PodSecurityContext{FSGroup: new(int64(1)), SeccompProfile: &v1.SeccompProfile{Type: v1.SeccompProfileTypeRuntimeDefault}}
		}), "fsGroup", []Dialect{Kubernetes}},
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
	if *c.SecurityContext.RunAsUser != 7 || sent.Spec.PriorityClassName != "" || c.VolumeMounts[0].MountPath != tokenDir || podspec.Volume(sent, c.VolumeMounts[0].Name).EmptyDir == nil {
		t.Errorf("got %+v", sent.Spec)
	}
}

func TestSlurmJobIsAsLargeAsThePod(t *testing.T) {
	amounts := func(cpu, memory string) v1.ResourceList {
		return v1.ResourceList{v1.ResourceCPU: resource.MustParse(cpu), v1.ResourceMemory: resource.MustParse(memory)}
	}
	requests := v1.ResourceRequirements{Requests: amounts("4", "2Gi")}
	for _, c := range []struct {
		each        []v1.ResourceRequirements
		pod         *v1.ResourceRequirements
		flags, want string
	}{
		{each: []v1.ResourceRequirements{{}}, want: "--cpus-per-task=1 --mem=1024"},
		{each: []v1.ResourceRequirements{requests}, want: "--cpus-per-task=4 --mem=2048"},
		{each: []v1.ResourceRequirements{{Requests: amounts("1", "1Gi"), Limits: amounts("2", "3Gi")}}, want: "--cpus-per-task=2 --mem=3072"},
		{each: []v1.ResourceRequirements{requests, {}, {Limits: amounts("500m", "1Gi")}}, want: "--cpus-per-task=5 --mem=3072"},
		{each: []v1.ResourceRequirements{{Limits: amounts("1", "1.1Gi")}}, flags: "--mem=8G", want: "--mem=8G --cpus-per-task=1 --mem=1127"},
		{each: []v1.ResourceRequirements{{}}, pod: &requests, want: "--cpus-per-task=4 --mem=2048"},
		{each: []v1.ResourceRequirements{requests}, flags: "-p big --mem=8G", want: "-p big --mem=8G --cpus-per-task=4"},
	} {
		pod := newPod()
		pod.Annotations, pod.Spec.Resources, pod.Spec.Containers = map[string]string{slurmFlags: c.flags}, c.pod, nil
		for _, resources := range c.each {
			pod.Spec.Containers = append(pod.Spec.Containers, v1.Container{Resources: resources})
		}
		// A limit would override the flags.
		if sent := mustResolve(t, Slurm, pod); sent.Annotations[slurmFlags] != c.want || hasLimit(sent, v1.ResourceCPU) || hasLimit(sent, v1.ResourceMemory) {
			t.Errorf("got %+v, want %q", sent, c.want)
		}
		sent := mustResolve(t, Portable, pod)
		for i, resources := range c.each {
			if sent.Annotations[slurmFlags] != c.want || !equality.Semantic.DeepEqual(sent.Spec.Containers[i].Resources, resources) {
				t.Errorf("an unknown plugin got %+v, want %q and the pod's own resources", sent, c.want)
			}
		}
	}
}

func TestPluginIsRecognised(t *testing.T) {
	t.Parallel()
	var asked atomic.Bool
	slurm := answer(http.StatusOK, `{"status":"ok","slurm_connected":true}`)
	for name, c := range map[string]struct {
		path   string
		answer quirk
		want   string
	}{
		"slurm":      {"/system-info", slurm, `"pa$$word"`},
		"kubernetes": {"/openapi.json", answer(http.StatusOK, `{"info":{"title":"interlink-kubernetes-plugin"}}`), `"pa$$$$word"`},
		"slurm, behind a proxy that fails once": {"/system-info", func(w http.ResponseWriter, r *http.Request, _ http.HandlerFunc) {
			if asked.Swap(true) {
				slurm(w, r, nil)
			} else {
				w.WriteHeader(http.StatusBadGateway)
			}
		}, `"pa$$word"`},
		"another in Python": {"/openapi.json", answer(http.StatusOK, `{"info":{"title":"FastAPI"}}`), setDialect},
		"one that hangs up": {"/system-info", hangUp, setDialect},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newBatchSystem(t)
			b.on(c.path, c.answer)
			agent := providertest.NewAgent(t, settingsFor(t, b.URL).Open)
			pod := agent.Add(withEnv(v1.EnvVar{Name: "P", Value: "pa$$word"}))
			var got string
			eventually(t, "a job or a refusal", func() bool {
				if _, err := agent.Provider.Sync(t.Context(), pod.Spec, pod.Inputs); err != nil {
					got = err.Error()
				}
				got += strings.Join(b.received("/create"), "")
				return got != ""
			})
			if !strings.Contains(got, c.want) {
				t.Errorf("got %s, want %s", got, c.want)
			}
		})
	}
}
