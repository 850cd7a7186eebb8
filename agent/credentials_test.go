package agent

import (
	"os"
	"slices"
	"strings"
	"testing"

	certutil "k8s.io/client-go/util/cert"

	"github.com/vkubelet/vkubelet/agent/systemd"
)

func TestCredentialFilesIncludeThoseThatAKubeconfigNames(t *testing.T) {
	t.Parallel()
	certificate, _, err := certutil.GenerateSelfSignedCertKey("authority", nil, nil)
	if err != nil {
		t.Fatal(err)
	}
	token, authority := writeFile(t, "hunter2"), writeFile(t, string(certificate))
	file := writeFile(t, strings.NewReplacer("token: hunter2", "tokenFile: "+token, "{server:", "{certificate-authority: "+authority+", server:").Replace(kubeconfig))
	for _, variable := range []string{"KUBECONFIG", "VKUBELET_BOOTSTRAP_KUBECONFIG"} {
		config, err := LoadConfig(environ(t, "KUBECONFIG=", variable+"="+file, "VKUBELET_STATE_DIR="+t.TempDir()))
		if err != nil {
			t.Fatal(err)
		}
		files := config.CredentialFiles()
		for _, want := range []string{file, token, authority} {
			if !slices.Contains(files, want) {
				t.Errorf("%s: %s is not among %q", variable, want, files)
			}
		}
		if _, err := os.Stat(systemd.EnvFile); err != nil && slices.Contains(files, systemd.EnvFile) {
			t.Errorf("%s does not exist, and is among %q", systemd.EnvFile, files)
		}
	}
}
