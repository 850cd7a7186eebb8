#compdef vkubelet
# Completion of vkubelet for zsh. The program itself works out the suggestions.

_vkubelet() {
  local program=${(Q)words[1]} line
  local -a suggestions
  for line in ${(f)"$(${program/#\~\//$HOME/} __complete "${(@Q)words[2,CURRENT-1]}" "$PREFIX" 2>/dev/null)"}; do
    if [[ $line == :files ]]; then
      _files
      return
    fi
    # _describe takes word:meaning.
    line=${line//:/\\:}
    suggestions+=("${line/$'\t'/:}")
  done
  _describe vkubelet suggestions
}

# From fpath this file is the function's body, and must complete at once. It may also be sourced.
if [[ $funcstack[1] == _vkubelet ]]; then
  _vkubelet "$@"
else
  compdef _vkubelet vkubelet
fi
