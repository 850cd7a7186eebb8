package registry

import (
	"fmt"
	"testing"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
)

func TestCredentialsMatchAsInKubernetes(t *testing.T) {
	var secrets []*v1.Secret
	for _, key := range []string{
		"https://index.docker.io/v1/", "docker.io/team", "*.corp.test", "a.corp.test", "http://a.corp.test/v2/team/", "a.corp.test:5000", "[::1]:5000",
	} {
		secrets = append(secrets, &v1.Secret{
			Type: v1.SecretTypeDockerConfigJson,
			Data: map[string][]byte{v1.DockerConfigJsonKey: fmt.Appendf(nil, `{"auths": {%q: {"username": "user", "password": %[1]q}}}`, key)},
		})
	}
	ring := keyringOf(secrets)
	for image, want := range map[string][]string{
		"nginx":                    {"https://index.docker.io/v1/"},
		"index.docker.io/team/app": {"docker.io/team", "https://index.docker.io/v1/"},
		"a.corp.test/team/app":     {"http://a.corp.test/v2/team/", "a.corp.test", "*.corp.test"},
		"b.corp.test/team/app":     {"*.corp.test"},
		"a.corp.test:5000/app":     {"a.corp.test:5000"},
		"[::1]:5000/app":           {"[::1]:5000"},
		"x.a.corp.test/app":        nil,
		"a.corp.test.other/app":    nil,
	} {
		name, err := ParseName(image)
		if err != nil {
			t.Fatal(err)
		}
		var got []string
		for _, c := range ring.lookUp(name.Repository()) {
			got = append(got, c.auth.Password)
		}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("%s: %s", image, diff)
		}
	}
}

func TestRedactHidesWhatARegistryIssued(t *testing.T) {
	got := credential{}.redact(`Get "https://cdn.test/b?sig=abc": no token in {"refresh_token": "abc"} for Bearer abc`)
	if want := `Get "https://cdn.test/b?[redacted]": no token in {"refresh_token": "[redacted]"} for Bearer [redacted]`; got != want {
		t.Errorf("got %s", got)
	}
}
