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

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// showRoot is a script for a pod whose files the test reads from outside.
const showRoot = `note root "$CONTAINER_SANDBOX_MOUNT_POINT"; ` + harness.Idle

func podPath(n *harness.Node, path string) string {
	n.T.Helper()
	return filepath.Join(n.Notes("root", 1)[0], path)
}

func awaitFile(n *harness.Node, path, want string) {
	n.T.Helper()
	path = podPath(n, path)
	expect.Eventually(n.T, fmt.Sprintf("%s to hold %q", path, want), func(context.Context) error {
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
	n := harness.StartNode(t)
	n.SetConfigMap("config", map[string]string{"a": "A", "b": "B"})
	n.SetSecret("secret", map[string]string{"key": "\x00binary\n"})
	pod := requesting(n.Pod("files", "cat all/a secret/key projected/key >/dev/null && "+showRoot), "memory", "64Mi")
	pod.Labels = map[string]string{"app": "web", "tier": "1"}
	harness.Mount(pod, "all", harness.ConfigMapVolume("config"))
	items, secret, optional := harness.ConfigMapVolume("config"), harness.SecretVolume("secret"), harness.SecretVolume("missing")
	items.ConfigMap.Items = []v1.KeyToPath{{Key: "b", Path: "deep/renamed", Mode: new(int32(0o755))}}
	secret.Secret.DefaultMode = new(int32(0o400))
	optional.Secret.Optional = new(true)
	harness.Mount(pod, "items", items)
	harness.Mount(pod, "secret", secret)
	harness.Mount(pod, "optional", optional)
	harness.Mount(pod, "downward", v1.VolumeSource{DownwardAPI: &v1.DownwardAPIVolumeSource{Items: []v1.DownwardAPIVolumeFile{
		labelsFile(), {Path: "memory", ResourceFieldRef: &v1.ResourceFieldSelector{ContainerName: "main", Resource: "limits.memory"}},
	}}})
	harness.Mount(pod, "projected", v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{DefaultMode: new(int32(0o440)), Sources: []v1.VolumeProjection{
		{ConfigMap: &v1.ConfigMapProjection{LocalObjectReference: harness.Ref("config")}},
		{Secret: &v1.SecretProjection{LocalObjectReference: harness.Ref("secret")}},
		{DownwardAPI: &v1.DownwardAPIProjection{Items: []v1.DownwardAPIVolumeFile{labelsFile()}}},
	}}})
	n.Run(pod)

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
		content, err := os.ReadFile(podPath(n, file.path))
		expect.NoError(t, err)
		expect.Equal(t, file.path, string(content), file.content)
		info, err := os.Stat(podPath(n, file.path))
		expect.NoError(t, err)
		expect.Equal(t, "mode of "+file.path, info.Mode().Perm(), file.mode)
	}
	expect.Equal(t, "an unlisted key exists", exists(podPath(n, "items/a")), false)
	expect.Equal(t, "the optional volume exists", exists(podPath(n, "optional")), true)
}

func TestVolumesFollowTheirSources(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t, "VKUBELET_RESYNC_PERIOD=1h")
	n.SetConfigMap("config", map[string]string{"kept": "1", "dropped": "1"})
	n.SetSecret("secret", map[string]string{"key": "1"})
	pod := n.Pod("following", showRoot)
	optional := harness.ConfigMapVolume("late")
	optional.ConfigMap.Optional = new(true)
	harness.Mount(pod, "config", harness.ConfigMapVolume("config"))
	harness.Mount(pod, "secret", harness.SecretVolume("secret"))
	harness.Mount(pod, "optional", optional)
	harness.Mount(pod, "downward", v1.VolumeSource{DownwardAPI: &v1.DownwardAPIVolumeSource{Items: []v1.DownwardAPIVolumeFile{labelsFile()}}})
	pod = n.Run(pod)
	// Programs that watch a volume rely on ..data being swapped for a new folder.
	before, err := os.Readlink(podPath(n, "config/..data"))
	expect.NoError(t, err)

	n.SetConfigMap("config", map[string]string{"kept": "2", "added": "2"})
	awaitFile(n, "config/kept", "2")
	awaitFile(n, "config/added", "2")
	_, err = os.Stat(podPath(n, "config/dropped"))
	expect.Equal(t, "the dropped key is gone", os.IsNotExist(err), true)
	after, err := os.Readlink(podPath(n, "config/..data"))
	expect.NoError(t, err)
	expect.Equal(t, "..data was swapped", after != before, true)

	n.SetConfigMap("late", map[string]string{"key": "here"})
	awaitFile(n, "optional/key", "here")
	n.Patch(pod, `{"metadata": {"labels": {"new": "label"}}}`)
	awaitFile(n, "downward/labels", `new="label"`)

	n.Kill()
	n.SetSecret("secret", map[string]string{"key": "2"})
	n.Start()
	awaitFile(n, "secret/key", "2")
}

func TestEmptyDirIsSharedAndSurvivesARestart(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Pod("shared", `[ -e data/first ] || { echo first run >data/first; exit 1; }
		until [ -s data/other ]; do sleep 0.2; done; cat data/first data/other`)
	pod.Spec.RestartPolicy = v1.RestartPolicyOnFailure
	pod.Spec.Containers = append(pod.Spec.Containers, n.Container("other", "echo other container >else/where/other"))
	harness.Mount(pod, "data", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
	pod.Spec.Containers[1].VolumeMounts[0].MountPath = "/else/where"
	expect.Equal(t, "output", n.Output(pod), "first run\nother container\n")
}

// Renewal takes eight minutes with the shortest token that the API server issues,
// so a unit test covers it.
func TestPitfallTokenHasThePodsAudienceAndLifetimeAndIsBoundToIt(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod := n.Pod("bearer", "cat vault/token")
	harness.Mount(pod, "vault", v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{{
		ServiceAccountToken: &v1.ServiceAccountTokenProjection{Path: "token", Audience: "vault", ExpirationSeconds: new(int64(900))},
	}}}})
	token := n.Output(pod)

	review, err := n.Admin.AuthenticationV1().TokenReviews().Create(t.Context(), &authenticationv1.TokenReview{
		Spec: authenticationv1.TokenReviewSpec{Token: token, Audiences: []string{"vault"}},
	}, metav1.CreateOptions{})
	expect.NoError(t, err)
	if !review.Status.Authenticated {
		t.Fatalf("the API server refuses the token: %s", review.Status.Error)
	}
	expect.Equal(t, "user", review.Status.User.Username, "system:serviceaccount:"+n.Name+":default")
	expect.Equal(t, "bound pod", review.Status.User.Extra["authentication.kubernetes.io/pod-uid"], authenticationv1.ExtraValue{string(n.Get(pod).UID)})

	payload, err := base64.RawURLEncoding.DecodeString(strings.Split(token, ".")[1])
	expect.NoError(t, err)
	var claims struct {
		Aud      []string
		Iat, Exp int64
	}
	expect.NoError(t, json.Unmarshal(payload, &claims))
	expect.Equal(t, "audiences", claims.Aud, []string{"vault"})
	expect.Equal(t, "lifetime", claims.Exp-claims.Iat, 900)
}

func TestPodReachesTheAPIServerAsItsServiceAccount(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	// The pod's user may have no way into the cache of tools.
	kubectl, err := os.ReadFile(harness.Suite.Tools.Kubectl)
	expect.NoError(t, err)
	expect.NoError(t, harness.WriteFile(n.Scratch("kubectl"), kubectl, 0o755))
	output := n.Output(n.Pod("client", `cd var/run/secrets/kubernetes.io/serviceaccount; cat namespace; echo
		"$SCRATCH/kubectl" --kubeconfig=/dev/null --cache-dir="$SCRATCH/cache" --certificate-authority=ca.crt --token="$(cat token)" \
			--server="https://$KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT" auth whoami -o jsonpath={.status.userInfo.username}`))
	expect.Equal(t, "output", output, n.Name+"\nsystem:serviceaccount:"+n.Name+":default")
}

func TestPitfallOnlyTheSecretsThatPodsNameAreRead(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t)
	for _, name := range []string{"named", "unrelated-1", "unrelated-2"} {
		n.SetSecret(name, map[string]string{"key": name})
		n.SetConfigMap(name, map[string]string{"key": name})
	}
	n.Start()
	pod := n.Pod("reader", "cat secret/key config/key")
	pod.Spec.AutomountServiceAccountToken = new(false)
	harness.Mount(pod, "secret", harness.SecretVolume("named"))
	harness.Mount(pod, "config", harness.ConfigMapVolume("named"))
	expect.Equal(t, "output", n.Output(pod), "namednamed")

	for _, resource := range []string{"secrets", "configmaps"} {
		asked := map[string]bool{}
		for _, request := range n.Requests(resource) {
			asked[request.ObjectRef.Namespace+"/"+request.ObjectRef.Name] = true
		}
		expect.Equal(t, resource+" asked for", asked, map[string]bool{n.Name + "/named": true})
	}
}
