package vm

import (
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/expect"
)

const (
	// credential is the key as the running agent has it.
	credential = "/run/credentials/" + agentUnit + "/vkubelet.offline-key"
	// installKey is what the agent and doctor advise, without sudo.
	installKey = "vkubelet offline-key && systemctl restart vkubelet"
)

func withoutSudo(text string) string { return strings.ReplaceAll(text, "sudo ", "") }

func (s *story) offlineKey(t *testing.T) {
	before := s.running(t)
	s.configure(t, "VKUBELET_OFFLINE_SECRETS=true")
	s.vm.run(t, "! systemctl restart "+agentUnit)
	expect.Equal(t, "the agent", s.vm.run(t, show(agentUnit, "ActiveState", "ExecMainStatus")), "failed 2")
	s.vm.await(t, "journalctl --unit="+agentUnit+" | sed 's/sudo //g' | grep -c '"+installKey+"'", "1")
	expect.Contains(t, "doctor's report", withoutSudo(s.vm.run(t, "! vkubelet doctor")), installKey)

	expect.Contains(t, "the command's output", s.vm.run(t, installKey), "Made a key", "TPM")
	expect.Equal(t, "the key's files", s.vm.run(t, "stat -c '%n %U %a' /etc/vkubelet/offline-key*"), "/etc/vkubelet/offline-key.cred root 600")
	s.vm.run(t, "test /proc/1/ns/mnt -ef /proc/$("+show(agentUnit, "MainPID")+")/ns/mnt")

	// Updates of the firmware, the boot loader, Secure Boot's lists and the kernel change these registers.
	key := s.vm.run(t, "sha256sum "+credential)
	s.vm.run(t, "for pcr in $(seq 0 15); do echo $pcr:sha256="+strings.Repeat("ab", 32)+"; done | xargs tpm2_pcrextend")
	s.vm.run(t, "systemctl restart "+agentUnit)
	expect.Contains(t, "the command's second output", s.vm.run(t, installKey), "Kept the key")
	expect.Equal(t, "the key", s.vm.run(t, "sha256sum "+credential), key)
	s.expectUndisturbed(t, before)
}

// clearedTPM loses the key, as a new mainboard would. The next boot shows that Secrets are kept under the new one.
func (s *story) clearedTPM(t *testing.T) {
	before := s.running(t)
	s.vm.run(t, "tpm2_clear; ! systemctl restart "+agentUnit)
	expect.Contains(t, "doctor's report", withoutSudo(s.vm.run(t, "! vkubelet doctor")), "cannot decrypt", installKey)

	output := s.vm.run(t, "vkubelet offline-key --no-tpm; systemctl restart "+agentUnit)
	expect.Contains(t, "the command's output", output, "The earlier key is of no use", "Made a key", "on the same disk")
	s.expectUndisturbed(t, before)
}
