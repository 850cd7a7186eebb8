package e2e

import (
	"encoding/json"
	"net/http"
	"testing"

	v1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestAPIListsOnlyWhatRunsAsRunningPods(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Pod("running", harness.Idle)
	pod.Spec.InitContainers = []v1.Container{n.Container("setup", "true")}
	pod = n.Run(pod)

	finished := n.Pod("finished", "true")
	finished.Spec.RestartPolicy = v1.RestartPolicyNever
	n.Await(n.Create(finished), "its end", harness.Finished)

	waiting := n.Pod("waiting", harness.Idle)
	harness.Mount(waiting, "missing", v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "missing"}})
	n.AwaitEvent(n.Create(waiting), "FailedMount")

	running := func(path string) []v1.Pod {
		var list v1.PodList
		expect.NoError(t, json.Unmarshal([]byte(n.Fetch(path)), &list))
		expect.Equal(t, "the kind of "+path, list.Kind, "PodList")
		return list.Items
	}
	for _, path := range []string{"/runningpods", "/runningpods/"} {
		pods := running(path)
		if len(pods) != 1 || pods[0].UID != pod.UID || len(pods[0].Spec.Containers) != 1 || pods[0].Spec.Containers[0].Name != "main" {
			t.Errorf("%s lists %v", path, pods)
		}
	}
	n.Delete(pod)
	n.AwaitGone(pod)
	expect.Equal(t, "running pods after the deletion", len(running("/runningpods/")), 0)

	expectStatus(t, "anonymous", n.Anonymous(), http.MethodGet, "/runningpods/", http.StatusUnauthorized)
	for subresource, want := range map[string]int{"pods": http.StatusOK, "proxy": http.StatusOK, "stats": http.StatusForbidden} {
		user := n.Name + "-" + subresource
		n.Grant(user, rbacv1.PolicyRule{Verbs: []string{"get"}, APIGroups: []string{""}, Resources: []string{"nodes/" + subresource}})
		expectStatus(t, user, n.As(controlplane.User{Name: user}), http.MethodGet, "/runningpods/", want)
	}
}
