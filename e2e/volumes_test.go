package e2e

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// showRoot is a script for a pod whose files the test reads from outside.
const showRoot = `note root "$CONTAINER_SANDBOX_MOUNT_POINT"; ` + idle

func (n *node) podPath(path string) string {
	n.t.Helper()
	return filepath.Join(n.notes("root", 1)[0], path)
}

func (n *node) awaitFile(path, want string) {
	n.t.Helper()
	path = n.podPath(path)
	eventually(n.t, fmt.Sprintf("%s to hold %q", path, want), func(context.Context) error {
		got, err := os.ReadFile(path)
		if err == nil && string(got) != want {
			return fmt.Errorf("it holds %q", got)
		}
		return err
	})
}

func labelsFile() v1.DownwardAPIVolumeFile {
	return v1.DownwardAPIVolumeFile{Path: "labels", FieldRef: &v1.ObjectFieldSelector{FieldPath: "metadata.labels"}}
}

func TestVolumesHaveTheirItemsAndModes(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	n.setConfigMap("config", map[string]string{"a": "A", "b": "B"})
	n.setSecret("secret", map[string]string{"key": "\x00binary\n"})
	pod := requesting(n.pod("files", "cat all/a secret/key projected/key >/dev/null && "+showRoot), "memory", "64Mi")
	pod.Labels = map[string]string{"app": "web", "tier": "1"}
	mount(pod, "all", configMapVolume("config"))
	items, secret, optional := configMapVolume("config"), secretVolume("secret"), secretVolume("missing")
	items.ConfigMap.Items = []v1.KeyToPath{{Key: "b", Path: "deep/renamed", Mode: new(int32(0o755))}}
	secret.Secret.DefaultMode = new(int32(0o400))
	optional.Secret.Optional = new(true)
	mount(pod, "items", items)
	mount(pod, "secret", secret)
	mount(pod, "optional", optional)
	mount(pod, "downward", v1.VolumeSource{DownwardAPI: &v1.DownwardAPIVolumeSource{Items: []v1.DownwardAPIVolumeFile{
		labelsFile(), {Path: "memory", ResourceFieldRef: &v1.ResourceFieldSelector{ContainerName: "main", Resource: "limits.memory"}},
	}}})
	mount(pod, "projected", v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{DefaultMode: new(int32(0o440)), Sources: []v1.VolumeProjection{
		{ConfigMap: &v1.ConfigMapProjection{LocalObjectReference: ref("config")}},
		{Secret: &v1.SecretProjection{LocalObjectReference: ref("secret")}},
		{DownwardAPI: &v1.DownwardAPIProjection{Items: []v1.DownwardAPIVolumeFile{labelsFile()}}},
	}}})
	n.run(pod)

	const labels = "app=\"web\"\ntier=\"1\""
	for _, file := range []struct {
		path, content string
		mode          fs.FileMode
	}{
		{"all/a", "A", 0o644}, {"all/b", "B", 0o644},
		{"items/deep/renamed", "B", 0o755},
		{"secret/key", "\x00binary\n", 0o400},
		{"downward/labels", labels, 0o644}, {"downward/memory", "67108864", 0o644},
		{"projected/a", "A", 0o440}, {"projected/key", "\x00binary\n", 0o440}, {"projected/labels", labels, 0o440},
	} {
		content, err := os.ReadFile(n.podPath(file.path))
		check(t, err)
		equal(t, file.path, string(content), file.content)
		info, err := os.Stat(n.podPath(file.path))
		check(t, err)
		equal(t, "mode of "+file.path, info.Mode().Perm(), file.mode)
	}
	equal(t, "an unlisted key exists", exists(n.podPath("items/a")), false)
	equal(t, "the optional volume exists", exists(n.podPath("optional")), true)
}

func TestVolumesFollowTheirSources(t *testing.T) {
	t.Parallel()
	n := startNode(t, "VKUBELET_RESYNC_PERIOD=1h")
	n.setConfigMap("config", map[string]string{"kept": "1", "dropped": "1"})
	n.setSecret("secret", map[string]string{"key": "1"})
	pod := n.pod("following", showRoot)
	optional := configMapVolume("late")
	optional.ConfigMap.Optional = new(true)
	mount(pod, "config", configMapVolume("config"))
	mount(pod, "secret", secretVolume("secret"))
	mount(pod, "optional", optional)
	mount(pod, "downward", v1.VolumeSource{DownwardAPI: &v1.DownwardAPIVolumeSource{Items: []v1.DownwardAPIVolumeFile{labelsFile()}}})
	pod = n.run(pod)
	// Programs that watch a volume rely on ..data being swapped for a new folder.
	before, err := os.Readlink(n.podPath("config/..data"))
	check(t, err)

	n.setConfigMap("config", map[string]string{"kept": "2", "added": "2"})
	n.awaitFile("config/kept", "2")
	n.awaitFile("config/added", "2")
	_, err = os.Stat(n.podPath("config/dropped"))
	equal(t, "the dropped key is gone", os.IsNotExist(err), true)
	after, err := os.Readlink(n.podPath("config/..data"))
	check(t, err)
	equal(t, "..data was swapped", after != before, true)

	n.setConfigMap("late", map[string]string{"key": "here"})
	n.awaitFile("optional/key", "here")
	n.patch(pod, `{"metadata": {"labels": {"new": "label"}}}`)
	n.awaitFile("downward/labels", `new="label"`)

	n.kill()
	n.setSecret("secret", map[string]string{"key": "2"})
	n.start()
	n.awaitFile("secret/key", "2")
}

func TestEmptyDirIsSharedAndSurvivesARestart(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.pod("shared", `[ -e data/first ] || { echo first run >data/first; exit 1; }
		until [ -s data/other ]; do sleep 0.2; done; cat data/first data/other`)
	pod.Spec.RestartPolicy = v1.RestartPolicyOnFailure
	pod.Spec.Containers = append(pod.Spec.Containers, n.container("other", "echo other container >else/where/other"))
	mount(pod, "data", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
	pod.Spec.Containers[1].VolumeMounts[0].MountPath = "/else/where"
	equal(t, "output", n.output(pod), "first run\nother container\n")
}

// Renewal takes eight minutes with the shortest token that the API server issues,
// so a unit test covers it.
func TestPitfallTokenHasThePodsAudienceAndLifetimeAndIsBoundToIt(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.pod("bearer", "cat vault/token")
	mount(pod, "vault", v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{{
		ServiceAccountToken: &v1.ServiceAccountTokenProjection{Path: "token", Audience: "vault", ExpirationSeconds: new(int64(900))},
	}}}})
	token := n.output(pod)

	review, err := n.admin.AuthenticationV1().TokenReviews().Create(t.Context(), &authenticationv1.TokenReview{
		Spec: authenticationv1.TokenReviewSpec{Token: token, Audiences: []string{"vault"}},
	}, metav1.CreateOptions{})
	check(t, err)
	if !review.Status.Authenticated {
		t.Fatalf("the API server refuses the token: %s", review.Status.Error)
	}
	equal(t, "user", review.Status.User.Username, "system:serviceaccount:"+n.Name+":default")
	equal(t, "bound pod", review.Status.User.Extra["authentication.kubernetes.io/pod-uid"], authenticationv1.ExtraValue{string(n.get(pod).UID)})

	payload, err := base64.RawURLEncoding.DecodeString(strings.Split(token, ".")[1])
	check(t, err)
	var claims struct {
		Aud      []string
		Iat, Exp int64
	}
	check(t, json.Unmarshal(payload, &claims))
	equal(t, "audiences", claims.Aud, []string{"vault"})
	equal(t, "lifetime", claims.Exp-claims.Iat, 900)
}

func TestPodReachesTheAPIServerAsItsServiceAccount(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	// The pod's user may have no way into the cache of tools.
	kubectl, err := os.ReadFile(suite.tools.Kubectl)
	check(t, err)
	check(t, writeFile(n.scratch("kubectl"), kubectl, 0o755))
	output := n.output(n.pod("client", `cd var/run/secrets/kubernetes.io/serviceaccount; cat namespace; echo
		"$SCRATCH/kubectl" --kubeconfig=/dev/null --cache-dir="$SCRATCH/cache" --certificate-authority=ca.crt --token="$(cat token)" \
			--server="https://$KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT" auth whoami -o jsonpath={.status.userInfo.username}`))
	equal(t, "output", output, n.Name+"\nsystem:serviceaccount:"+n.Name+":default")
}

func TestPitfallOnlyTheSecretsThatPodsNameAreRead(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	for _, name := range []string{"named", "unrelated-1", "unrelated-2"} {
		n.setSecret(name, map[string]string{"key": name})
		n.setConfigMap(name, map[string]string{"key": name})
	}
	n.start()
	pod := n.pod("reader", "cat secret/key config/key")
	pod.Spec.AutomountServiceAccountToken = new(false)
	mount(pod, "secret", secretVolume("named"))
	mount(pod, "config", configMapVolume("named"))
	equal(t, "output", n.output(pod), "namednamed")

	for _, resource := range []string{"secrets", "configmaps"} {
		asked := map[string]bool{}
		for _, request := range n.requests(resource) {
			asked[request.ObjectRef.Namespace+"/"+request.ObjectRef.Name] = true
		}
		equal(t, resource+" asked for", asked, map[string]bool{n.Name + "/named": true})
	}
}
