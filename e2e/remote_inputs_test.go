package e2e

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func reviewToken(n *harness.Node, token string) authenticationv1.TokenReviewStatus {
	n.T.Helper()
	review, err := n.Admin.AuthenticationV1().TokenReviews().Create(n.T.Context(),
		&authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token}}, metav1.CreateOptions{})
	expect.NoError(n.T, err)
	return review.Status
}

func TestRemotePodKeepsItsHomeIdentity(t *testing.T) {
	t.Parallel()
	const account = "var/run/secrets/kubernetes.io/serviceaccount/"
	r := harness.StartRemote(t)
	n := r.StartHome()
	pod := n.Pod("self", showRoot)
	pod.Labels = map[string]string{"app": "web"}
	harness.MainOf(pod).Env = append(harness.MainOf(pod).Env, fieldVar("NAME", "metadata.name"), fieldVar("NAMESPACE", "metadata.namespace"),
		fieldVar("POD_UID", "metadata.uid"), fieldVar("NODE", "spec.nodeName"), fieldVar("APP", "metadata.labels['app']"))
	harness.Mount(pod, "self", v1.VolumeSource{DownwardAPI: &v1.DownwardAPIVolumeSource{Items: []v1.DownwardAPIVolumeFile{
		labelsFile(),
		{Path: "name", FieldRef: &v1.ObjectFieldSelector{FieldPath: "metadata.name"}},
		{Path: "namespace", FieldRef: &v1.ObjectFieldSelector{FieldPath: "metadata.namespace"}},
	}}})
	pod = n.Run(pod)

	host, port, err := net.SplitHostPort(n.Proxy.Address)
	expect.NoError(t, err)
	expect.Contains(t, "the environment", "\n"+n.Kubectl("exec", pod.Name, "--", "env"),
		"\nNAME=self\n", "\nNAMESPACE="+n.Name+"\n", "\nPOD_UID="+string(pod.UID)+"\n", "\nNODE="+n.Name+"\n", "\nAPP=web\n",
		"\nKUBERNETES_SERVICE_HOST="+host+"\n", "\nKUBERNETES_SERVICE_PORT="+port+"\n")
	for path, want := range map[string]string{
		"self/name": "self", "self/namespace": n.Name, "self/labels": `app="web"`,
		account + "namespace": n.Name, account + "ca.crt": string(n.Cluster.ServerCA.PEM),
	} {
		awaitFile(n, path, want)
	}
	n.Patch(pod, `{"metadata": {"labels": {"app": "renamed"}}}`)
	awaitFile(n, "self/labels", `app="renamed"`)

	token := n.Kubectl("exec", pod.Name, "--", "cat", account+"token")
	atHome := reviewToken(n, token)
	expect.Equal(t, "the token's user at home", atHome.User.Username, "system:serviceaccount:"+n.Name+":default")
	expect.Equal(t, "the token's pod", atHome.User.Extra["authentication.kubernetes.io/pod-uid"], authenticationv1.ExtraValue{string(pod.UID)})
	expect.Equal(t, "the remote cluster takes the token", reviewToken(r.Worker, token).Authenticated, false)
	expect.Lacks(t, "the agent's log", n.AgentLog(), token)

	tokenless := n.Pod("tokenless", "! test -e "+account+"token")
	tokenless.Spec.AutomountServiceAccountToken = new(false)
	n.Output(tokenless)
}

func TestRemoteMirrorsFollowTheirSourcesAndGoWithTheirLastUser(t *testing.T) {
	t.Parallel()
	const login = `{"auths": {"registry.example": {"username": "me", "password": "private"}}}`
	r := harness.StartRemote(t)
	n := r.StartHome()
	n.SetConfigMap("config", map[string]string{"key": "first config"})
	n.SetSecret("unused", map[string]string{"key": "stays home"})
	_, err := n.Admin.CoreV1().Secrets(n.Name).Create(t.Context(), &v1.Secret{
		ObjectMeta: harness.Named("login"), Type: v1.SecretTypeDockerConfigJson, StringData: map[string]string{v1.DockerConfigJsonKey: login},
	}, metav1.CreateOptions{})
	expect.NoError(t, err)

	first := n.Pod("first", `echo "$WORD"; `+harness.Idle)
	first.Spec.ImagePullSecrets = []v1.LocalObjectReference{harness.Ref("login")}
	harness.MainOf(first).Env = append(harness.MainOf(first).Env, configVar("WORD", "config", "key", false))
	last := n.Pod("last", showRoot)
	for _, pod := range []*v1.Pod{first, last} {
		harness.Mount(pod, "secret", harness.SecretVolume("secret"))
		harness.Mount(pod, "config", harness.ConfigMapVolume("config"))
	}
	first = n.Create(first)
	n.Events.Await(t, "word of the missing Secret", func(v harness.Version[*v1.Event]) bool {
		return v.Object.InvolvedObject.UID == first.UID && strings.Contains(v.Object.Message, `"secret" not found`)
	})
	n.SetSecret("secret", map[string]string{"key": "first secret"})
	first, last = n.Await(first, "be Ready", harness.Ready), n.Run(last)
	n.AwaitLogs(first, "first config\n")
	awaitFile(n, "secret/key", "first secret")

	twin := r.AwaitTwin(t, first, "be Ready", harness.Ready)
	mirrors := readRemote(r, twin.Namespace)
	expect.Equal(t, "a Secret that no pod names is mirrored", mirrors.holds("stays home"), false)
	expect.Equal(t, "the twin names the pull secret's mirror", slices.ContainsFunc(mirrors.secrets, func(secret v1.Secret) bool {
		return slices.Contains(twin.Spec.ImagePullSecrets, harness.Ref(secret.Name)) &&
			secret.Type == v1.SecretTypeDockerConfigJson && string(secret.Data[v1.DockerConfigJsonKey]) == login
	}), true)

	n.SetSecret("secret", map[string]string{"key": "second secret"})
	n.SetConfigMap("config", map[string]string{"key": "second config"})
	awaitFile(n, "secret/key", "second secret")
	awaitFile(n, "config/key", "second config")

	n.Kill()
	n.SetSecret("secret", map[string]string{"key": "third secret"})
	n.Delete(first)
	n.Start()
	awaitFile(n, "secret/key", "third secret")
	n.AwaitGone(first)
	expect.Eventually(t, "the pull secret's mirror to go", func(ctx context.Context) (err error) {
		if mirrors, err = contentsOf(ctx, r, twin.Namespace); err == nil && mirrors.holds(login) {
			return fmt.Errorf("it is among %d objects", len(mirrors.objects()))
		}
		return err
	})
	expect.Equal(t, "mirrors that are still in use are kept", mirrors.holds("third secret") && mirrors.holds("second config"), true)
	expectUndisturbed(n, last)

	n.Delete(last)
	awaitRemoteClean(r, twin.Namespace)
	expect.Lacks(t, "the agent's log", n.AgentLog(), "first secret", "second secret", "third secret", "private")
}
