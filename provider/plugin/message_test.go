package plugin

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/vkubelet/vkubelet/provider"
)

func TestPluginsTextIsShownUnlessASecretWasSent(t *testing.T) {
	t.Parallel()
	imports := newPod()
	imports.Spec.Containers[0].EnvFrom = []v1.EnvFromSource{{SecretRef: &v1.SecretEnvSource{}}}
	for name, spec := range map[string]*v1.Pod{
		"nothing":   withVolume(newPod(), "v", v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{}}),
		"env":       withEnv(v1.EnvVar{Name: "P", ValueFrom: &v1.EnvVarSource{SecretKeyRef: &v1.SecretKeySelector{Key: "p"}}}),
		"envFrom":   imports,
		"volume":    withVolume(newPod(), "v", v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "login"}}),
		"projected": withVolume(newPod(), "v", v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{{Secret: &v1.SecretProjection{}}}}}),
		"token":     withVolume(newPod(), "token", tokenVolume()),
	} {
		t.Run(name, func(t *testing.T) {
			const text = "cannot use hunter2"
			want := withheld
			if name == "nothing" || name == "token" {
				want = text
			}
			b, agent := setUp(t)
			b.on("/create", answer(http.StatusTooManyRequests, text))
			b.on("/getLogs", answer(http.StatusInternalServerError, text))
			b.on("/delete", answer(http.StatusInternalServerError, text))
			pod := agent.Start(spec)
			if got := awaitWaiting(pod, reasonNotSubmitted).Message; got != "the plugin answered /create with 429 Too Many Requests ("+want+")" {
				t.Errorf("/create: got %q", got)
			}
			b.on("/create", nil)
			pod.AwaitReady()

			// A standby has not sent the pod, and must withhold the same.
			failOver(t, agent)
			pod.AwaitReady()
			_, err := pod.Logs("main", provider.LogOptions{})
			wantError(t, err, want)
			pod.Stop(0)
			if got := pod.Await("not killed", func(s provider.Status) bool { return s.Reason == reasonNotKilled }).Message; !strings.Contains(got, want) {
				t.Errorf("/delete: got %q", got)
			}
			b.set(pod, `{"terminated":{"exitCode":1,"reason":"Error","message":"`+text+`"}}`)
			if got := pod.AwaitFinished().Containers[0].State.Terminated.Message; got != want {
				t.Errorf("/status: got %q", got)
			}
			if events := fmt.Sprint(agent.Events()); strings.Contains(events, text) != (want == text) {
				t.Errorf("got the events %s", events)
			}
		})
	}
}

func TestTokensSignatureIsNeverShown(t *testing.T) {
	// These are fewer claims than any API server gives a pod's token.
	uid := string(uuid.NewUUID())
	claims := `{"aud":["a"],"exp":1800000000,"iat":1800000000,"iss":"i","kubernetes.io":{"namespace":"n","pod":{"name":"p","uid":"` + uid +
		`"},"serviceaccount":{"name":"s","uid":"` + uid + `"}},"nbf":1800000000,"sub":"system:serviceaccount:n:s"}`
	encode := func(part string) string { return base64.RawURLEncoding.EncodeToString([]byte(part)) }
	signed := encode(`{"alg":"ES256","kid":"`+strings.Repeat("k", 43)+`"}`) + "." + encode(claims) + "."
	if len(signed) < int(shortText) {
		t.Fatalf("a signature can begin at byte %d, within the limit", len(signed))
	}
	limit := textLimitOf(withVolume(newPod(), "token", tokenVolume()))
	for name, form := range map[string]func(token string) string{
		"as it is":   func(token string) string { return token },
		"as bytes":   func(token string) string { return fmt.Sprintf("%d", []byte(token)) },
		"wrapped":    func(token string) string { return regexp.MustCompile(`.{40}`).ReplaceAllString(token, "$0\n") },
		"end of it":  func(token string) string { return "..." + token[len(signed):] },
		"hex of end": func(token string) string { return fmt.Sprintf("%x", token[len(signed):]) },
	} {
		// What is shown must not depend on the signature.
		one := quote("bad token "+form(signed+encode(strings.Repeat("1", 64))), limit)
		other := quote("bad token "+form(signed+encode(strings.Repeat("2", 64))), limit)
		if one != other || !strings.HasPrefix(one, "bad token ") {
			t.Errorf("%s: got %q and %q", name, one, other)
		}
	}
}

func TestMalformedAnswerIsNotQuoted(t *testing.T) {
	t.Parallel()
	b := newBatchSystem(t)
	c, err := newClient(settingsFor(t, b.URL))
	if err != nil {
		t.Fatal(err)
	}
	b.on("/delete", func(w http.ResponseWriter, _ *http.Request, _ http.HandlerFunc) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		fmt.Fprintln(conn, "P=hunter2")
	})
	if got := describe(c.delete(t.Context(), newPod()), noText); got != "the plugin's answer to /delete is not valid HTTP" {
		t.Errorf("got %q", got)
	}
	b.on("/delete", hangUp)
	wantError(t, c.delete(t.Context(), newPod()), "did not answer /delete: EOF")
}
