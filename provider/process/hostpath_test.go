package process_test

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/process"
	"github.com/vkubelet/vkubelet/provider/providertest"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// hostFolder is one that pods' users can pass through.
func hostFolder(t *testing.T) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "host")
	check(t, err)
	t.Cleanup(func() { check(t, os.RemoveAll(dir)) })
	check(t, os.Chmod(dir, 0o755))
	return dir
}

func agentAllowing(t *testing.T, folders ...string) *providertest.Agent {
	t.Helper()
	first := newRange()
	return providertest.NewAgent(t, (&process.Settings{
		UIDs: process.UIDRange{First: first, Last: first + 9}, Path: "/usr/bin:/bin", Unconfined: true,
		HostPathOptions: supervisor.HostPathOptions{AllowedHostPaths: folders},
		Supervisor:      supervisor.Options{LogMaxSize: 1 << 20, LogMaxFiles: 2, MaxBackOff: time.Minute},
	}).Open)
}

func hostPath(path string, kind v1.HostPathType) v1.VolumeSource {
	return v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: path, Type: &kind}}
}

func hostPathPod(script, path string, kind v1.HostPathType) *v1.Pod {
	spec := shellPod("builder", script)
	mount(spec, hostPath(path, kind), v1.VolumeMount{Name: "cache", MountPath: "/cache"})
	return spec
}

func awaitWaiting(pod *providertest.Pod, message string) {
	pod.Await("waiting with: "+message, func(s provider.Status) bool {
		waiting := s.Containers[0].State.Waiting
		return waiting != nil && strings.Contains(waiting.Message, message)
	})
}

func TestPodsShareACacheThatOutlastsThem(t *testing.T) {
	t.Parallel()
	allowed := filepath.Join(hostFolder(t), "missing")
	agent, cache := agentAllowing(t, allowed), filepath.Join(allowed, "go", "build")
	first := agent.Start(hostPathPod(`umask 077; cd cache; mkdir plain; echo one >plain/file
		mkdir -m 700 private; echo one >private/file; chmod 4700 private/file
		mkdir ~/moved; echo one >~/moved/file; mv ~/moved .; echo made; exec sleep 600`, cache, v1.HostPathDirectoryOrCreate))
	first.AwaitReady()
	first.AwaitLog("main", "made")
	use := func(folders string) string {
		spec := hostPathPod(`for d in `+folders+`; do echo two >>$d/file && cat $d/file && mkdir $d/sub && rm $d/file; done`, cache, v1.HostPathDirectory)
		spec.Spec.Containers[0].WorkingDir = "/cache"
		return output(t, agent.Start(spec))
	}
	if got := use("plain"); got != "one\ntwo\n" {
		t.Errorf("beside the first pod: %q", got)
	}
	agent.Reopen()
	first.Stop(0)
	first.AwaitFinished()
	first.Remove()
	if info, err := os.Stat(filepath.Join(cache, "private", "file")); err != nil || os.Geteuid() == 0 && info.Mode() != 0o770 {
		t.Errorf("a setuid file is left as %v, %v", info, err)
	}
	if got := use("private moved"); got != "one\ntwo\none\ntwo\n" {
		t.Errorf("after the first pod: %q", got)
	}
	if os.Geteuid() == 0 && !strings.Contains(output(t, agent.Start(shellPod("other", "ls "+cache))), "Permission denied") {
		t.Error("a pod with no hostPath can read the cache")
	}
}

func TestHostPathTypes(t *testing.T) {
	t.Parallel()
	allowed := hostFolder(t)
	check(t, os.WriteFile(filepath.Join(allowed, "file"), nil, 0o644))
	socket, err := net.Listen("unix", filepath.Join(allowed, "socket"))
	check(t, err)
	defer socket.Close()
	agent := agentAllowing(t, allowed)
	for _, c := range []struct {
		name string
		kind v1.HostPathType
		// test is what the pod finds true; without one, it must wait.
		test string
	}{
		{"", v1.HostPathDirectory, "-d cache"},
		{"file", v1.HostPathUnset, "-f cache"},
		{"file", v1.HostPathFile, "-f cache"},
		{"socket", v1.HostPathSocket, "-S cache"},
		{"new/folder", v1.HostPathUnset, "-d cache -a -w cache"},
		{"new-file", v1.HostPathFileOrCreate, "-f cache -a -w cache"},
		{"absent", v1.HostPathDirectory, ""},
		{"absent", v1.HostPathFile, ""},
		{"absent/file", v1.HostPathFileOrCreate, ""},
		{"file", v1.HostPathDirectoryOrCreate, ""},
		{"file", v1.HostPathSocket, ""},
		{"socket", v1.HostPathFileOrCreate, ""},
		{"file", v1.HostPathCharDev, ""},
		{"file", v1.HostPathBlockDev, ""},
	} {
		pod := agent.Start(hostPathPod("test "+c.test, filepath.Join(allowed, c.name), c.kind))
		if c.test == "" {
			awaitWaiting(pod, "hostPath type check failed")
		} else if phase := pod.AwaitFinished().Phase; phase != v1.PodSucceeded {
			t.Errorf("%+v: %s", c, phase)
		}
		pod.Stop(0)
		pod.AwaitFinished()
	}
	if _, err := os.Lstat(filepath.Join(allowed, "absent")); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a type that makes nothing made something: %v", err)
	}
}

func TestSubPathAndWorkingDirectoryAreMadeInAHostPath(t *testing.T) {
	t.Parallel()
	cache := filepath.Join(hostFolder(t), "cache")
	spec := hostPathPod("echo here >file", cache, v1.HostPathDirectoryOrCreate)
	spec.Spec.Containers[0].VolumeMounts[0].SubPath, spec.Spec.Containers[0].WorkingDir = "a/b", "/cache/c"
	pod := agentAllowing(t, cache).Start(spec)
	pod.AwaitFinished()
	pod.Remove()
	if data, err := os.ReadFile(filepath.Join(cache, "a/b/c/file")); string(data) != "here\n" {
		t.Errorf("got %q, %v", data, err)
	}
}

func TestLinkInACacheLeadsNobodyElsewhere(t *testing.T) {
	t.Parallel()
	cache, outside, alias := filepath.Join(hostFolder(t), "cache"), hostFolder(t), filepath.Join(hostFolder(t), "alias")
	planted := filepath.Join(cache, "planted")
	check(t, os.Symlink(planted, alias))
	agent := agentAllowing(t, planted, cache, alias)
	agent.Start(hostPathPod(fmt.Sprintf("ln -s %q cache/planted", outside), cache, v1.HostPathDirectoryOrCreate)).AwaitFinished()

	subPath, workingDir := hostPathPod("true", cache, v1.HostPathDirectory), hostPathPod("true", cache, v1.HostPathDirectory)
	subPath.Spec.Containers[0].VolumeMounts[0].SubPath = "planted/made"
	workingDir.Spec.Containers[0].WorkingDir = "/cache/planted/made"
	for _, spec := range []*v1.Pod{
		hostPathPod("true", planted, v1.HostPathDirectory), hostPathPod("true", planted+"/made", v1.HostPathDirectoryOrCreate),
		hostPathPod("true", planted+"/made", v1.HostPathFileOrCreate), subPath, workingDir,
	} {
		awaitWaiting(agent.Start(spec), "planted is a symbolic link")
	}
	for _, path := range []string{outside, alias} {
		if agent.Provider.Check(hostPathPod("true", path, v1.HostPathDirectory)) == nil {
			t.Errorf("the link has made %s an allowed folder", path)
		}
	}
	if entries, err := os.ReadDir(outside); err != nil || len(entries) > 0 {
		t.Errorf("outside the cache: %v, %v", entries, err)
	}
}

func TestHostPathRefusals(t *testing.T) {
	t.Parallel()
	allowed := hostFolder(t)
	narrow, wide := agentAllowing(t, allowed), agentAllowing(t, "/")
	wide.Start(shellPod("running", "exec sleep 600")).AwaitReady()
	at := func(path string) *v1.Pod { return hostPathPod("true", path, v1.HostPathUnset) }
	nested, message := at(allowed), at(allowed)
	mount(nested, secret(), v1.VolumeMount{Name: "secret", MountPath: "/cache/secret"})
	message.Spec.Containers[0].TerminationMessagePath = "/cache/message"
	const setting = "VKUBELET_ALLOWED_HOST_PATHS"
	for name, c := range map[string]struct {
		agent *providertest.Agent
		pod   *v1.Pod
		want  []string
		local bool
	}{
		"no list":              {agentAllowing(t), at(allowed), []string{"spec.volumes[0].hostPath.path: ", setting}, true},
		"above":                {narrow, at(filepath.Dir(allowed)), []string{setting}, true},
		"a longer name":        {narrow, at(allowed + "2"), []string{setting}, true},
		"a step back":          {narrow, at(allowed + "/../other"), []string{"'..'"}, true},
		"in the state":         {wide, at(wide.Host.StateDir + "/pki"), []string{"own folders"}, true},
		"around the state":     {wide, at(filepath.Dir(wide.Host.StateDir)), []string{"own folders"}, true},
		"the Secrets":          {wide, at(memoryOf(t, wide)), []string{"own folders"}, true},
		"a mount inside":       {narrow, nested, []string{"volumeMounts: /cache/secret lies in the hostPath"}, false},
		"a message file in it": {narrow, message, []string{"volumeMounts: /cache/message lies in the hostPath"}, false},
	} {
		rejection, ok := errors.AsType[*provider.Rejection](c.agent.Provider.Check(c.pod))
		if !ok || rejection.Local != c.local || slices.ContainsFunc(c.want, func(part string) bool { return !strings.Contains(rejection.Message, part) }) {
			t.Errorf("%s: got %+v", name, rejection)
		}
	}
	check(t, wide.Provider.Check(at(allowed)))
}
