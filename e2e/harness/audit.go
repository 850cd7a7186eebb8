package harness

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
)

// suiteAudit shows what an agent asked for, whether or not it was allowed.
const suiteAudit = `
- level: Metadata
  userGroups: ["system:nodes"]
  resources: [{group: "", resources: [secrets, configmaps]}]
- level: Request
  userGroups: ["system:nodes"]
  verbs: [delete]
`

type AuditEntry struct {
	Verb          string
	User          struct{ Username string }
	ObjectRef     struct{ Resource, Namespace, Name string }
	RequestObject struct{ Preconditions struct{ UID string } }
}

// Audit is the folder of an API server's audit policy and log.
type Audit string

func (a Audit) log() string { return filepath.Join(string(a), "audit.log") }

// Flags writes a policy with these rules, and returns the API server's flags for it.
func (a Audit) Flags(rules string) ([]string, error) {
	const head = "apiVersion: audit.k8s.io/v1\nkind: Policy\nomitStages: [RequestReceived]\nrules:"
	policy := filepath.Join(string(a), "audit.yaml")
	return []string{"--audit-policy-file=" + policy, "--audit-log-path=" + a.log()}, os.WriteFile(policy, []byte(head+rules), 0o600)
}

// Entries returns those that have been written whole.
func (a Audit) Entries(t *testing.T) (entries []AuditEntry) {
	t.Helper()
	log, err := os.ReadFile(a.log())
	expect.NoError(t, err)
	for line := range bytes.Lines(log[:bytes.LastIndexByte(log, '\n')+1]) {
		var entry AuditEntry
		expect.NoError(t, json.Unmarshal(line, &entry))
		entries = append(entries, entry)
	}
	return entries
}

// Requests returns the audited requests of the node's agent for one resource.
func (n *Node) Requests(resource string) []AuditEntry {
	n.T.Helper()
	return slices.DeleteFunc(Audit(Suite.dir).Entries(n.T), func(entry AuditEntry) bool {
		return entry.User.Username != controlplane.Node(n.Name).Name || entry.ObjectRef.Resource != resource
	})
}
