// Package join gets a node its certificates through certificate signing requests
// (CSRs), keeps them in a folder, and renews them.
package join

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/provider"
)

// The variables that errors name.
const (
	serverVar = "VKUBELET_SERVER"
	tokenVar  = "VKUBELET_TOKEN"
	hashVar   = "VKUBELET_CA_CERT_HASH"
	fileVar   = "VKUBELET_BOOTSTRAP_KUBECONFIG"
)

const makeToken provider.Fix = "run `kubeadm token create --print-join-command` on the control plane, set " +
	serverVar + ", " + tokenVar + " and " + hashVar + " from what it prints, and restart the agent"

// Settings say how a node joins. Their methods change nothing, on disk or in the cluster.
type Settings struct {
	// Dir holds the keys and certificates.
	Dir      string
	NodeName string
	// Server, if set, replaces any other address of the API server.
	Server string
	// CAHashes each have the form sha256:<lower-case hexadecimal>.
	CAHashes []string
	// At most one of these two is set.
	Token, BootstrapKubeconfig string
}

// SettingError is a failure that only another value of a variable can fix.
type SettingError struct {
	Variable string
	Err      error
}

func (e *SettingError) Error() string { return e.Variable + ": " + e.Err.Error() }

func settingErrorf(variable, format string, args ...any) *SettingError {
	return &SettingError{variable, fmt.Errorf(format, args...)}
}

// kubeconfig is the one file that holds the server, its authority, and the node's
// certificate and key, so that they change together.
func (s *Settings) kubeconfig() string { return filepath.Join(s.Dir, "node.kubeconfig") }

// HasJoined reports whether a join has left credentials, usable or not.
func (s *Settings) HasJoined() bool {
	_, err := os.Stat(s.kubeconfig())
	return err == nil
}

// CanJoin reports whether a token or a bootstrap kubeconfig is given.
func (s *Settings) CanJoin() bool { return s.Token != "" || s.BootstrapKubeconfig != "" }

// Load returns the credentials of an earlier join, if they are for this node and
// cluster; they may have expired. Otherwise it returns the settings that prevent a join.
func (s *Settings) Load() (*kube.Credentials, []*SettingError) {
	creds, mismatch := s.joined()
	if mismatch == nil && creds != nil {
		return creds, nil
	}
	var problems []*SettingError
	switch {
	case s.BootstrapKubeconfig != "":
		if _, err := s.fromFile(); err != nil {
			problems = append(problems, err)
		}
	case s.Token == "" && mismatch != nil:
		problems = append(problems, settingErrorf(mismatch.Variable, "%w; or, to join afresh, %w", mismatch.Err, makeToken))
	case s.Token == "":
		problems = append(problems, settingErrorf(tokenVar, "this node has not joined yet; %w", makeToken))
	case s.knownCluster() == nil:
		if s.Server == "" {
			problems = append(problems, settingErrorf(serverVar, "%s needs it", tokenVar))
		}
		if len(s.CAHashes) == 0 {
			problems = append(problems, settingErrorf(hashVar, "%s needs it, to tell the cluster from an impostor; "+
				"`kubeadm token create --print-join-command` prints it", tokenVar))
		}
	}
	if strings.HasPrefix(s.Server, "http://") {
		problems = append(problems, settingErrorf(serverVar, "joining needs https"))
	}
	return nil, problems
}

// joined returns the stored credentials, if any, and why they do not fit the settings.
func (s *Settings) joined() (*kube.Credentials, *SettingError) {
	if _, err := os.Stat(s.kubeconfig()); errors.Is(err, os.ErrNotExist) {
		return nil, nil
	}
	creds, err := kube.LoadCredentials([]string{s.kubeconfig()}, s.Server)
	switch {
	case err != nil:
		return nil, settingErrorf("VKUBELET_STATE_DIR", "cannot use %s: %w; restore that file", s.kubeconfig(), err)
	case creds.Unverified:
		return nil, settingErrorf(serverVar, "a node that has joined needs https")
	case creds.Certificate() == nil:
		return nil, settingErrorf("VKUBELET_STATE_DIR", "%s holds no certificate; restore that file", s.kubeconfig())
	case !s.pins(creds.CA):
		return nil, settingErrorf(hashVar, "this node joined a cluster whose authority has the hash %s; correct or unset the variable", strings.Join(hashes(creds.CA), ","))
	}
	if bootstrap, err := s.fromFile(); err == nil && !shareAuthority(bootstrap.CA, creds.CA) {
		return nil, settingErrorf(fileVar, "it is for another cluster than the one that this node joined")
	}
	if name := creds.Certificate().Leaf.Subject.CommonName; name != userPrefix+s.NodeName {
		return creds, settingErrorf("VKUBELET_NODE_NAME", "this node joined as %s, not %s; set that name", strings.TrimPrefix(name, userPrefix), s.NodeName)
	}
	return creds, nil
}

// knownCluster returns the cluster of an earlier join, or nil. Its authority is trusted already, so no discovery is needed.
func (s *Settings) knownCluster() *kube.Cluster {
	if creds, _ := s.joined(); creds != nil {
		return &creds.Cluster
	}
	return nil
}

func (s *Settings) fromFile() (*kube.Credentials, *SettingError) {
	if s.BootstrapKubeconfig == "" {
		return nil, settingErrorf(fileVar, "it is not set")
	}
	creds, err := kube.LoadCredentials([]string{s.BootstrapKubeconfig}, s.Server)
	switch {
	case err != nil:
		return nil, &SettingError{fileVar, err}
	case creds.Unverified:
		return nil, settingErrorf(fileVar, "joining needs a verified server: give the file an https address and a certificate-authority, without insecure-skip-tls-verify")
	case !s.pins(creds.CA):
		return nil, settingErrorf(hashVar, "it matches no authority in %s; %w", s.BootstrapKubeconfig, provider.Fix("correct or unset it"))
	}
	return creds, nil
}
