package plugin

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

func TestMaskFindsAValueInAnyForm(t *testing.T) {
	for _, value := range []string{"hunter2", "42", `q"w'e<r>t\y`, "z x\nc v\nb m", "пароль", "\xff\xfe\x01k"} {
		for _, echo := range []string{
			value, strconv.Quote(value), strconv.QuoteToASCII(value), url.QueryEscape(value), fmt.Sprintf("%d", []byte(value)),
			base64.StdEncoding.EncodeToString([]byte(value)), fmt.Sprintf("%x", value), strings.ReplaceAll(value, "'", `'"'"'`),
		} {
			if got, ok := mask("cannot use P="+echo+" here", [][]byte{nil, []byte(value)}); !ok || got != "cannot use [redacted] here" {
				t.Errorf("%q as %q: got %q, %t", value, echo, got, ok)
			}
		}
	}
	if got, _ := mask("line 3: horse: not found", [][]byte{[]byte("correct horse battery")}); got != "line 3: [redacted] not found" {
		t.Errorf("a part of a value: got %q", got)
	}
	if _, ok := mask("cannot use !@#$", [][]byte{[]byte("!@#$")}); ok {
		t.Error("a value of punctuation counts as masked")
	}
}

func TestRefusalOfAPodWithSecretsSaysWhy(t *testing.T) {
	b, agent := setUp(t)
	b.on("/create", answer(http.StatusGatewayTimeout, "sbatch: invalid partition; P=hunter2 and swordfish or xyzzy"))
	spec := withEnv(v1.EnvVar{Name: "P", Value: "hunter2", ValueFrom: &v1.EnvVarSource{SecretKeyRef: &v1.SecretKeySelector{Key: "p"}}})
	withVolume(spec, "login", v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "login"}})
	withVolume(spec, "mixed", v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{{Secret: &v1.SecretProjection{}}}}})
	pod := agent.Add(spec)
	pod.Inputs.SetFiles("login", provider.File{Path: "p", Data: []byte("swordfish")})
	pod.Inputs.SetFiles("mixed", provider.File{Path: "p", Data: []byte("xyzzy")})
	if got := pod.AwaitFinished().Message; !strings.Contains(got, "(sbatch: invalid partition; [redacted] and [redacted] or [redacted])") {
		t.Errorf("got %q", got)
	}
}

func TestImportedVariablesCountAsSecret(t *testing.T) {
	spec := &v1.Container{EnvFrom: []v1.EnvFromSource{{Prefix: "DB_", SecretRef: &v1.SecretEnvSource{}}}}
	got := secretVariables(spec, []provider.EnvVar{{Name: "DB_KEY", Value: "hunter2"}, {Name: "QUEUE", Value: "short"}})
	if len(got) != 1 || string(got[0]) != "hunter2" {
		t.Errorf("got %q", got)
	}
}
