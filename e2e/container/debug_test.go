package container

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestDebugFindsATargetThatRestartedDuringThePull(t *testing.T) {
	t.Parallel()
	resume := make(chan struct{})
	slow := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		<-resume
		images.ServeHTTP(w, r)
	}))
	defer slow.Close()
	letPull := sync.OnceFunc(func() { close(resume) })
	defer letPull()

	n := newNode(t)
	n.Start()
	pod := n.pod(`if [ -e "$SCRATCH/crash" ]; then echo second run >/mark; note back yes; ` + idle + `; fi; await crash`)
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod = n.Run(pod)
	image := strings.Replace(images.busybox, images.Host, slow.Listener.Addr().String(), 1)
	n.Kubectl("debug", pod.Name, "--image="+image, "--container=debugger", "--target=main", "--profile=general", "--", "cat", "/proc/1/root/mark")
	n.Events.Await(t, "the debugger's pull", func(v harness.Version[*v1.Event]) bool {
		return v.Object.Reason == "Pulling" && strings.Contains(v.Object.Message, image)
	})
	n.Release("crash")
	n.Notes("back", 1)
	letPull()

	n.Await(pod, "be debugged", func(pod *v1.Pod) bool {
		return len(pod.Status.EphemeralContainerStatuses) == 1 && pod.Status.EphemeralContainerStatuses[0].State.Terminated != nil
	})
	expect.Equal(t, "the debugger's output", n.Kubectl("logs", pod.Name, "debugger"), "second run\n")
}
