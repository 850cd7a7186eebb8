package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// manifestFolder is a node's VKUBELET_STATIC_POD_PATH.
type manifestFolder struct {
	n    *harness.Node
	path string
}

// newManifestFolder is emptied before the node's clean-up, which cannot delete static pods.
func newManifestFolder(n *harness.Node) manifestFolder {
	f := manifestFolder{n, filepath.Join(n.Dir, "manifests")}
	expect.NoError(n.T, os.Mkdir(f.path, 0o700))
	n.Env = append(n.Env, "VKUBELET_STATIC_POD_PATH="+f.path)
	n.T.Cleanup(func() {
		files, _ := filepath.Glob(filepath.Join(f.path, "*")) // the pattern is valid
		for _, file := range files {
			expect.NoError(n.T, os.Remove(file))
		}
		for _, v := range n.PodHistory.Latest() {
			if staticUID(v.Object) != "" && n.Running() {
				n.AwaitGone(v.Object)
			}
		}
	})
	return f
}

// pod restarts always, in the node's namespace.
func (f manifestFolder) pod(name, script string) *v1.Pod {
	pod := f.n.Pod(name, script)
	pod.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}
	pod.Namespace, pod.Spec.RestartPolicy = f.n.Name, v1.RestartPolicyAlways
	return pod
}

func (f manifestFolder) write(pod *v1.Pod) {
	f.n.T.Helper()
	manifest, err := json.Marshal(pod)
	expect.NoError(f.n.T, err)
	draft := filepath.Join(f.n.Dir, "draft")
	expect.NoError(f.n.T, os.WriteFile(draft, manifest, 0o600))
	expect.NoError(f.n.T, os.Rename(draft, filepath.Join(f.path, pod.Name+".json")))
}

func (f manifestFolder) remove(pod *v1.Pod) {
	f.n.T.Helper()
	expect.NoError(f.n.T, os.Remove(filepath.Join(f.path, pod.Name+".json")))
}

// awaitMirror waits for a Ready mirror pod of the static pod, other than the one with the UID after.
func (f manifestFolder) awaitMirror(static *v1.Pod, after types.UID) *v1.Pod {
	f.n.T.Helper()
	return f.n.PodHistory.Await(f.n.T, "a new mirror pod of "+static.Name, func(v harness.Version[*v1.Pod]) bool {
		return v.Object.Name == static.Name+"-"+f.n.Name && v.Object.UID != after && !v.Gone && harness.Ready(v.Object)
	})
}

func staticUID(mirror *v1.Pod) types.UID {
	return types.UID(mirror.Annotations[v1.MirrorPodAnnotationKey])
}

func TestStaticPodRunsBeforeJoiningAndThenGetsAMirrorPod(t *testing.T) {
	t.Parallel()
	j := newJoiner(t, harness.Suite.Cluster)
	n, folder := j.Node, newManifestFolder(j.Node)
	web := folder.pod("web", `note runs $$; [ -e "$SCRATCH/crash" ] || { await crash; exit 3; }; echo hello; `+harness.Idle)
	folder.write(web)
	n.Launch()
	n.Notes("runs", 1)
	n.Release("crash")
	n.Notes("runs", 2)

	n.Stop()
	j.useToken()
	n.Launch()
	j.kubectl("certificate", "approve", j.awaitPending("join").Name)
	n.AwaitServing()
	mirror := folder.awaitMirror(web, "")
	status := harness.StatusOf(mirror, "main")
	expect.Equal(t, "restarts", status.RestartCount, 1)
	expect.Equal(t, "the run before joining", harness.Ending(status.LastTerminationState), "Error 3")
	expect.Equal(t, "the owner", mirror.OwnerReferences, []metav1.OwnerReference{
		{APIVersion: "v1", Kind: "Node", Name: n.Name, UID: n.Object().UID, Controller: new(true)},
	})

	t.Log("kubectl works on the mirror pod, and the kubelet API lists the static pod")
	n.AwaitLogs(mirror, "hello")
	expect.Contains(t, "exec", n.Kubectl("exec", mirror.Name, "--", "echo", "inside"), "inside")
	expect.Contains(t, "the metrics", n.Fetch("/metrics/resource"), `pod="`+mirror.Name+`"`)
	var listed v1.PodList
	expect.NoError(t, json.Unmarshal([]byte(n.Fetch("/pods")), &listed))
	if len(listed.Items) != 1 || listed.Items[0].UID != staticUID(mirror) || !harness.Ready(&listed.Items[0]) {
		t.Errorf("/pods lists %v", listed.Items)
	}
	n.Kubectl("drain", n.Name)

	t.Log("a restart of the agent leaves the mirror pod's status as it is")
	n.Kill()
	n.Start()
	n.Run(n.Pod("later", harness.Idle))
	for _, version := range n.PodHistory.Of(mirror.UID) {
		if version.Generation == mirror.Generation && len(version.Status.ContainerStatuses) > 0 {
			expect.Equal(t, "the start time", version.Status.StartTime, mirror.Status.StartTime)
		}
	}
	expect.Equal(t, "the mirror pod's conditions", n.Get(mirror).Status.Conditions, mirror.Status.Conditions)

	t.Log("edits and deletions of the mirror pod do not touch the pod")
	n.Patch(mirror, `{"spec":{"activeDeadlineSeconds":1,"containers":[{"name":"main","image":"other"}]}}`)
	for _, grace := range []int64{3600, 0} {
		n.DeleteWithin(mirror, grace)
		next := folder.awaitMirror(web, mirror.UID)
		expect.Equal(t, "the container", harness.StatusOf(next, "main"), status)
		expect.Equal(t, "the start time", next.Status.StartTime, mirror.Status.StartTime)
		mirror = next
	}
	expect.Equal(t, "runs", len(n.Notes("runs", 2)), 2)
}

func TestStaticPodFollowsItsFile(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t)
	folder := newManifestFolder(n)
	version := func(name string) *v1.Pod {
		pod := folder.pod("web", "trap 'note life term; exit 0' TERM; note life "+name+"; idle")
		harness.MainOf(pod).Lifecycle = &v1.Lifecycle{PreStop: harness.Hook(`note life hook; await stop; rm "$SCRATCH/stop"`)}
		return pod
	}
	folder.write(version("one"))
	n.Start()
	first := folder.awaitMirror(version("one"), "")
	expect.Eventually(t, "the static pod's events", func(context.Context) error {
		if text := n.Kubectl("describe", "pod", first.Name); !strings.Contains(text, "Started container") {
			return fmt.Errorf("kubectl describe says:\n%s", text)
		}
		return nil
	})

	t.Log("the file changes while the agent is down")
	n.Notes("life", 1)
	n.Kill()
	web := version("two")
	folder.write(web)
	n.Start()
	n.Notes("life", 2)
	n.Release("stop")
	second := folder.awaitMirror(web, first.UID)

	t.Log("the file is moved out, and back in while the pod still stops")
	n.Notes("life", 4)
	folder.remove(web)
	n.Notes("life", 5)
	folder.write(web)
	// The folder has been read again once this pod runs.
	folder.write(folder.pod("other", harness.Idle))
	folder.awaitMirror(folder.pod("other", ""), "")
	n.Release("stop")
	third := folder.awaitMirror(web, second.UID)
	expect.Equal(t, "the static pod's UID", staticUID(third), staticUID(second))
	expect.Equal(t, "restarts", harness.StatusOf(third, "main").RestartCount, 0)

	n.Notes("life", 7)
	n.Release("stop")
	folder.remove(web)
	n.AwaitGone(third)
	expect.Equal(t, "the pods' lives", strings.Join(n.Notes("life", 9), " "), "one hook term two hook term two hook term")
	expect.Lacks(t, "the agent's log", n.AgentLog(), "the provider failed")
}

func TestStaticPodRunsThoughItsMirrorPodIsRefused(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t)
	n.Env = append(n.Env, "VKUBELET_NAMESPACE="+n.Name)
	folder := newManifestFolder(n)
	pod := folder.pod("early", "note runs $$; echo hello; "+harness.Idle)
	pod.Namespace = n.Name + "-later"
	folder.write(pod)
	n.Start()
	const refusal = "cannot keep a mirror pod up to date"
	n.AwaitLog(refusal)
	n.Notes("runs", 1)

	n.CreateNamespace(pod.Namespace)
	history := harness.Record(t, n.Admin, &v1.Pod{}, "pods", pod.Namespace, "")
	mirror := history.Await(t, "the mirror pod", func(v harness.Version[*v1.Pod]) bool { return harness.Ready(v.Object) })
	expect.Contains(t, "the logs", n.Kubectl("logs", "--namespace="+pod.Namespace, mirror.Name), "hello")
	folder.remove(pod)
	history.Await(t, "the mirror pod to go", func(v harness.Version[*v1.Pod]) bool { return v.Gone })
	expect.Equal(t, "runs", len(n.Notes("runs", 1)), 1)
	expect.Equal(t, "warnings", strings.Count(n.AgentLog(), refusal), 1)
}
