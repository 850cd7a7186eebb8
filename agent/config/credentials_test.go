package config

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	certutil "k8s.io/client-go/util/cert"
)

const (
	tokenSecret = "hunter2hunter2xy"
	withToken   = "VKUBELET_TOKEN=abcdef." + tokenSecret
	withServer  = "VKUBELET_SERVER=127.0.0.1:1"
	someHash    = "aaaabbbbccccddddeeeeFFFF0000111122223333444455556666777788889999"
	withHash    = "VKUBELET_CA_CERT_HASH=" + someHash
)

func unjoined(t *testing.T, settings ...string) []string {
	return append([]string{"KUBECONFIG=", "VKUBELET_STATE_DIR=" + filepath.Join(t.TempDir(), "state")}, settings...)
}

func TestJoiningValuesAsPeoplePasteThem(t *testing.T) {
	config, err := load(environ(t, unjoined(t, withServer, strings.ToUpper(withToken)+" ", withHash+", SHA256:"+someHash+",")...))
	if err != nil {
		t.Fatal(err)
	}
	hash, joining := "sha256:"+strings.ToLower(someHash), config.Joining
	if joining.Server != "https://127.0.0.1:1" || joining.Token != "abcdef."+tokenSecret || !slices.Equal(joining.CAHashes, []string{hash, hash}) {
		t.Errorf("got %+v", joining)
	}
	if _, err := os.Stat(string(config.StateDir)); config.Credentials != nil || err == nil {
		t.Error("loading the configuration made credentials or a state directory")
	}
}

func TestJoiningMistakes(t *testing.T) {
	const file = "VKUBELET_BOOTSTRAP_KUBECONFIG="
	insecure := strings.Replace(kubeconfig, "{server", "{insecure-skip-tls-verify: true, server", 1)
	cert, key, err := certutil.GenerateSelfSignedCertKey("node", nil, nil)
	if err != nil {
		t.Fatal(err)
	}
	for want, settings := range map[string][]string{
		"VKUBELET_CA_CERT_HASH is not set: VKUBELET_TOKEN needs it": {withServer, withToken},
		"VKUBELET_SERVER is not set":                                {withToken, withHash},
		"VKUBELET_TOKEN is not set: this node has not joined":       {withServer, withHash},
		"joining needs https":                                       {"VKUBELET_SERVER=http://127.0.0.1:1", withToken, withHash},
		"not a SHA-256 hash":                                        {withServer, withToken, withHash + "0"},
		"belongs in VKUBELET_TOKEN":                                 {"VKUBELET_SERVER=abcdef." + tokenSecret, withToken, withHash},
		`"abcdef.***"`:                                              {withServer, withToken, "VKUBELET_CA_CERT_HASH=abcdef." + tokenSecret},
		"VKUBELET_TOKEN=(hidden): not 6 letters":                    {withServer, withToken + "0", withHash},
		"a token of k3s's own":                                      {withServer, "VKUBELET_TOKEN=K10ab::server:" + tokenSecret, withHash},
		"gets credentials of its own":                               {withServer, withToken, withHash, "KUBECONFIG=" + writeFile(t, kubeconfig)},
		"another way to join":                                       {withToken, file + writeFile(t, kubeconfig)},
		"/none does not exist":                                      {file + "/none"},
		"needs a verified server":                                   {file + writeFile(t, insecure)},
		"matches no authority":                                      {file + writeFile(t, kubeconfig), withHash},
		"or join with VKUBELET_SERVER":                              {},
		"already gives the certificate": {
			withServer, withToken, withHash, "VKUBELET_SERVING_CERT_CSR=true",
			"APISERVER_CERT_LOCATION=" + writeFile(t, string(cert)), "APISERVER_KEY_LOCATION=" + writeFile(t, string(key)),
		},
	} {
		got := mistakes(t, unjoined(t, settings...)...)
		if len(got) != 1 || !strings.Contains(got[0], want) || strings.Contains(got[0], tokenSecret) {
			t.Errorf("got %q, want one mistake with %q and no token", got, want)
		}
	}
}

func TestCredentialFilesIncludeThoseThatAKubeconfigNames(t *testing.T) {
	t.Parallel()
	certificate, _, err := certutil.GenerateSelfSignedCertKey("authority", nil, nil)
	if err != nil {
		t.Fatal(err)
	}
	token, authority := writeFile(t, "hunter2"), writeFile(t, string(certificate))
	file := writeFile(t, strings.NewReplacer("token: hunter2", "tokenFile: "+token, "{server:", "{certificate-authority: "+authority+", server:").Replace(kubeconfig))
	for _, variable := range []string{"KUBECONFIG", "VKUBELET_BOOTSTRAP_KUBECONFIG"} {
		config, err := load(environ(t, "KUBECONFIG=", variable+"="+file, "VKUBELET_STATE_DIR="+t.TempDir()))
		if err != nil {
			t.Fatal(err)
		}
		files := config.credentialFiles()
		for _, want := range []string{file, token, authority} {
			if !slices.Contains(files, want) {
				t.Errorf("%s: %s is not among %q", variable, want, files)
			}
		}
		if _, err := os.Stat(stock().EnvFile()); err != nil && slices.Contains(files, stock().EnvFile()) {
			t.Errorf("%s does not exist, and is among %q", stock().EnvFile(), files)
		}
	}
}
