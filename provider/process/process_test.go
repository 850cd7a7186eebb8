package process_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/process"
	"github.com/vkubelet/vkubelet/provider/process/launch"
	"github.com/vkubelet/vkubelet/provider/providertest"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper/daemon"
)

func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == "keeper" {
		os.Exit(daemon.Main(os.Args[2:], nil))
	}
	if len(os.Args) > 1 && os.Args[1] == launch.Command {
		os.Exit(launch.Main(os.Args[2:]))
	}
	os.Exit(m.Run())
}

var ranges atomic.Uint32

// newRange returns the first of ten UIDs that no other test has.
func newRange() uint32 { return 1_800_000_000 + uint32(os.Getpid()%10_000)*5000 + ranges.Add(1)*10 }

// open gives each opening UIDs of its own, since a pod's end kills every process of its UID.
func open(allowRunAsUser bool) provider.Open {
	return func(ctx context.Context, host provider.Host) (provider.Provider, error) {
		first := newRange()
		return (&process.Settings{
			UIDs: process.UIDRange{First: first, Last: first + 9}, AllowRunAsUser: allowRunAsUser, Path: "/usr/bin:/bin", Unconfined: true,
			Supervisor: supervisor.Options{LogMaxSize: 1 << 20, LogMaxFiles: 2, MaxBackOff: time.Minute},
		}).Open(ctx, host)
	}
}

func needRoot(t *testing.T) {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("only a root agent gives pods users of their own")
	}
}

func shellPod(name, script string) *v1.Pod {
	return providertest.NewPod(name, v1.RestartPolicyNever, providertest.Shell("main", "label", script))
}

// output runs the pod to its end.
func output(t *testing.T, pod *providertest.Pod) string {
	t.Helper()
	pod.AwaitFinished()
	text, err := pod.Logs("main", provider.LogOptions{})
	if err != nil {
		t.Fatal(err)
	}
	return text
}

func mount(pod *v1.Pod, source v1.VolumeSource, mount v1.VolumeMount) {
	if !slices.ContainsFunc(pod.Spec.Volumes, func(v v1.Volume) bool { return v.Name == mount.Name }) {
		pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: mount.Name, VolumeSource: source})
	}
	pod.Spec.Containers[0].VolumeMounts = append(pod.Spec.Containers[0].VolumeMounts, mount)
}

func emptyDir() v1.VolumeSource { return v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}} }
func secret() v1.VolumeSource {
	return v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "s"}}
}

func TestContract(t *testing.T) {
	t.Parallel()
	providertest.Run(t, open(false), providertest.Options{Image: "label", Runs: true, Durable: true})
}

func TestMountsAndWorkingDirectory(t *testing.T) {
	t.Parallel()
	spec := shellPod("mounts", `
		top=$CONTAINER_SANDBOX_MOUNT_POINT
		cat "$top/data/keys/key" "$top/etc/one.conf"
		echo here >made && cat "$top/data/part/deep/made"
		echo gone >"$top/etc/scratch"`)
	spec.Spec.Containers[0].WorkingDir = "/part/deep"
	mount(spec, secret(), v1.VolumeMount{Name: "secret", MountPath: "/data/keys/"})
	mount(spec, secret(), v1.VolumeMount{Name: "secret", MountPath: "etc/one.conf", SubPath: "key"})
	mount(spec, emptyDir(), v1.VolumeMount{Name: "data", MountPath: "/data"})
	mount(spec, emptyDir(), v1.VolumeMount{Name: "data", MountPath: "/part", SubPath: "part"})
	pod := providertest.NewAgent(t, open(false)).Add(spec)
	pod.Inputs.SetFiles("secret", provider.File{Path: "key", Data: []byte("value\n"), Mode: 0o400})
	if got, want := output(t, pod), "value\nvalue\nhere\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestLinkInAVolumeLeadsTheAgentNowhere(t *testing.T) {
	t.Parallel()
	outside := t.TempDir()
	spec := shellPod("links", "true")
	mount(spec, emptyDir(), v1.VolumeMount{Name: "data", MountPath: "/data"})
	spec.Spec.InitContainers = []v1.Container{providertest.Shell("plant", "label", fmt.Sprintf("ln -s %q data/out", outside))}
	spec.Spec.InitContainers[0].VolumeMounts = spec.Spec.Containers[0].VolumeMounts
	mount(spec, emptyDir(), v1.VolumeMount{Name: "data", MountPath: "/sub", SubPath: "out/made"})
	pod := providertest.NewAgent(t, open(false)).Start(spec)
	pod.Await("a refused subPath", func(s provider.Status) bool {
		waiting := s.Containers[0].State.Waiting
		return waiting != nil && waiting.Reason == "CreateContainerConfigError" && strings.Contains(waiting.Message, "out/made")
	})
	if entries, err := os.ReadDir(outside); err != nil || len(entries) > 0 {
		t.Errorf("outside the volume: %v, %v", entries, err)
	}
}

func TestMissingSourceWaitsAndRecovers(t *testing.T) {
	t.Parallel()
	agent := providertest.NewAgent(t, open(false))
	spec := shellPod("late", "cat s/key")
	mount(spec, secret(), v1.VolumeMount{Name: "s", MountPath: "/s"})
	pod := agent.Add(spec)
	pod.Inputs.SetFilesError(errors.New(`secret "s" not found`))
	const message = `MountVolume.SetUp failed for volume "s" : secret "s" not found`
	pod.Await("the reason", func(s provider.Status) bool {
		return s.Phase == v1.PodPending && s.Containers[0].State.Waiting.Message == message
	})
	if !slices.ContainsFunc(agent.Events(), func(e provider.Event) bool { return e.Reason == "FailedMount" && e.Message == message }) {
		t.Errorf("no FailedMount among %v", agent.Events())
	}
	pod.Inputs.SetFiles("s", provider.File{Path: "key", Data: []byte("found\n"), Mode: 0o644})
	pod.Inputs.SetFilesError(nil)
	if got := output(t, pod); got != "found\n" {
		t.Errorf("got %q", got)
	}
}

func TestTerminationMessages(t *testing.T) {
	t.Parallel()
	agent := providertest.NewAgent(t, open(false))
	for i, c := range []struct{ script, want string }{
		{"echo log; printf done >dev/termination-log; exit 1", "done"},
		{"echo log; exit 1", "log\n"},
		{"echo log", ""},
		{"yes | head -c 9000 >dev/termination-log", strings.Repeat("y\n", 2048)},
		{"ln -sf /etc/passwd dev/termination-log", ""},
	} {
		spec := shellPod(fmt.Sprint("message-", i), c.script)
		spec.Spec.Containers[0].TerminationMessagePolicy = v1.TerminationMessageFallbackToLogsOnError
		if got := agent.Start(spec).AwaitFinished().Containers[0].State.Terminated.Message; got != c.want {
			t.Errorf("%s: got %q, want %q", c.script, got, c.want)
		}
	}
}

func TestMissingProgramIsAStartError(t *testing.T) {
	t.Parallel()
	spec := shellPod("missing", "")
	spec.Spec.Containers[0].Command, spec.Spec.Containers[0].Args = []string{"no-such-program"}, nil
	agent := providertest.NewAgent(t, open(false))
	exit := agent.Start(spec).Await("finished", func(status provider.Status) bool {
		if len(status.Containers) > 0 && status.Containers[0].State.Running != nil {
			t.Error("it was reported as running")
		}
		return status.Finished()
	}).Containers[0].State.Terminated
	if slices.ContainsFunc(agent.Events(), func(event provider.Event) bool { return event.Reason == "Started" }) {
		t.Error("an event says that it started")
	}
	if exit.Reason != "StartError" || exit.ExitCode != 128 || !strings.Contains(exit.Message, "no-such-program") {
		t.Errorf("got %+v", exit)
	}
}

func TestPodsCannotReadEachOtherOrTheAgent(t *testing.T) {
	t.Parallel()
	needRoot(t)
	agent := providertest.NewAgent(t, open(false))
	spec := shellPod("owner", `cd -P s && echo "at $PWD/key" && exec sleep 600`)
	mount(spec, secret(), v1.VolumeMount{Name: "s", MountPath: "/s"})
	owner := agent.Add(spec)
	owner.Inputs.SetFiles("s", provider.File{Path: "key", Data: []byte("private"), Mode: 0o644})
	owner.AwaitReady()
	owner.AwaitLog("main", "/key\n")
	text, err := owner.Logs("main", provider.LogOptions{})
	if err != nil {
		t.Fatal(err)
	}
	agent.Reopen()
	key := strings.TrimSpace(strings.TrimPrefix(text, "at "))
	record := filepath.Join(agent.Host.StateDir, "pods", string(spec.UID)+".json")
	got := output(t, agent.Start(shellPod("other", fmt.Sprintf("cat %q %q; ls %q", key, record, agent.Host.StateDir))))
	if strings.Count(got, "Permission denied") != 3 {
		t.Errorf("want three refusals, got:\n%s", got)
	}
}

func TestRunAsUserWhereAllowed(t *testing.T) {
	t.Parallel()
	needRoot(t)
	spec := shellPod("chosen", "id -u; id -g; touch data/file && ls -n data/file | awk '{print $4}'")
	spec.Spec.SecurityContext = &v1.PodSecurityContext{RunAsUser: new(int64(64001)), RunAsGroup: new(int64(64002)), FSGroup: new(int64(64003))}
	mount(spec, emptyDir(), v1.VolumeMount{Name: "data", MountPath: "/data"})
	if got, want := output(t, providertest.NewAgent(t, open(true)).Start(spec)), "64001\n64002\n64003\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestRefusalsNameEveryField(t *testing.T) {
	t.Parallel()
	spec := shellPod("refused", "true")
	spec.Spec.RuntimeClassName = new("gvisor")
	spec.Spec.SecurityContext = &v1.PodSecurityContext{RunAsUser: new(int64(64001))}
	spec.Spec.InitContainers = []v1.Container{{Name: "init", SecurityContext: &v1.SecurityContext{Privileged: new(true)}}}
	mount(spec, v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{}}, v1.VolumeMount{Name: "claim", MountPath: "/a"})
	mount(spec, emptyDir(), v1.VolumeMount{Name: "data", MountPath: "/b", ReadOnly: true})
	rejection, ok := errors.AsType[*provider.Rejection](providertest.NewAgent(t, open(false)).Provider.Check(spec))
	if !ok {
		t.Fatal("the pod was not refused")
	}
	for _, field := range []string{
		"spec.runtimeClassName", "spec.securityContext.runAsUser", "spec.volumes[0].persistentVolumeClaim",
		"spec.initContainers[0].command", "spec.initContainers[0].securityContext.privileged",
		"spec.containers[0].volumeMounts[1].readOnly",
	} {
		if !strings.Contains(rejection.Message, field+": ") {
			t.Errorf("%s is not in: %s", field, rejection.Message)
		}
	}
}

func TestRefusalIsLocalOnlyIfEveryCauseIs(t *testing.T) {
	t.Parallel()
	backend := providertest.NewAgent(t, open(false)).Provider
	for name, c := range map[string]struct {
		change func(*v1.PodSpec)
		local  bool
	}{
		"the user alone":           {func(*v1.PodSpec) {}, true},
		"and the runtime's cause":  {func(spec *v1.PodSpec) { spec.HostUsers = new(false) }, false},
		"and a supervisor's cause": {func(spec *v1.PodSpec) { spec.RuntimeClassName = new("gvisor") }, false},
	} {
		pod := shellPod("refused", "true")
		pod.Spec.SecurityContext = &v1.PodSecurityContext{RunAsUser: new(int64(64001))}
		c.change(&pod.Spec)
		if rejection, ok := errors.AsType[*provider.Rejection](backend.Check(pod)); !ok || rejection.Local != c.local {
			t.Errorf("%s: got %#v, want Local to be %t", name, rejection, c.local)
		}
	}
}

func TestNestedMountsTakeTurnsOrAreRefused(t *testing.T) {
	t.Parallel()
	agent := providertest.NewAgent(t, open(false))
	spec := shellPod("nested", "cat w/cache/key; printf main >w/message")
	spec.Spec.Containers[0].TerminationMessagePath = "/w/message"
	mount(spec, emptyDir(), v1.VolumeMount{Name: "work", MountPath: "/w"})
	first := spec.Spec.Containers[0]
	first.Name, first.Command, first.Args = "first", []string{"mkdir", "w/cache"}, nil
	spec.Spec.InitContainers = []v1.Container{first}
	mount(spec, secret(), v1.VolumeMount{Name: "secret", MountPath: "/w/cache"})
	pod := agent.Add(spec)
	pod.Inputs.SetFiles("secret", provider.File{Path: "key", Data: []byte("value"), Mode: 0o644})
	if got := output(t, pod) + " " + pod.Status.Containers[0].State.Terminated.Message; got != "value main" {
		t.Errorf("got %q", got)
	}

	together := spec.DeepCopy()
	together.Spec.InitContainers[0].RestartPolicy = new(v1.ContainerRestartPolicyAlways)
	if err := agent.Provider.Check(together); err == nil || !strings.Contains(err.Error(), "/w/message lies in a shared volume") {
		t.Errorf("got %v", err)
	}
}

func TestHookSeesRawValuesAndMayLeaveAChildBehind(t *testing.T) {
	t.Parallel()
	spec := shellPod("hooked", "until [ -e done ]; do sleep 0.05; done; cat value")
	spec.Spec.Containers[0].Env = []v1.EnvVar{{Name: "RAW", Value: "a\xffb"}}
	spec.Spec.Containers[0].Lifecycle = &v1.Lifecycle{PostStart: &v1.LifecycleHandler{Exec: &v1.ExecAction{
		Command: []string{"sh", "-c", `printf %s "$RAW" >value; (sleep 1; echo late; touch done) &`},
	}}}
	if got := output(t, providertest.NewAgent(t, open(false)).Start(spec)); got != "a\xffb" {
		t.Errorf("got %q", got)
	}
}

func TestEscapedWriterDoesNotKeepAPodFromEnding(t *testing.T) {
	t.Parallel()
	needRoot(t)
	agent := providertest.NewAgent(t, open(false))
	pod := agent.Start(shellPod("busy", "exec sleep 600"))
	pod.AwaitReady()
	script := `env -i sh -c 'i=0; while [ $i -lt 9999999 ]; do : >f$((i%50)); i=$((i+1)); done' &`
	if err := agent.Provider.(provider.Executor).Exec(t.Context(), pod.Ref("main"), []string{"sh", "-c", script}, provider.Streams{}); err != nil {
		t.Fatal(err)
	}
	pod.Stop(0)
	pod.AwaitFinished()
	if i := slices.IndexFunc(agent.Events(), func(e provider.Event) bool { return e.Warning }); i >= 0 {
		t.Errorf("got %+v", agent.Events()[i].Message)
	}
}
