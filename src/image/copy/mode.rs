//! Modes as `chmod` spells them with letters, such as `+x` and `u=rwX,go=rX`.

/// Absent if `changes` is not of that form. No umask applies.
pub(crate) fn changed_mode(changes: &str, mut mode: u32, is_directory: bool) -> Option<u32> {
    for clause in changes.split(',') {
        let (who, actions) = clause.split_at(clause.find(['+', '-', '='])?);
        let mut mask = if who.is_empty() { 0o7777 } else { 0 };
        for class in who.chars() {
            mask |= match class {
                'u' => 0o4700,
                'g' => 0o2070,
                'o' => 0o1007,
                'a' => 0o7777,
                _ => return None,
            };
        }
        let (mut adds, is_executable) = (true, is_directory || mode & 0o111 != 0);
        for action in actions.chars() {
            let bits = match action {
                '+' | '-' | '=' => {
                    adds = action != '-';
                    mode &= if action == '=' { !mask } else { !0 };
                    continue;
                }
                'r' => 0o444,
                'w' => 0o222,
                'X' if !is_executable => 0,
                'x' | 'X' => 0o111,
                's' => 0o6000,
                't' => 0o1000,
                _ => return None,
            };
            mode = if adds { mode | (bits & mask) } else { mode & !(bits & mask) };
        }
    }
    Some(mode)
}
